"""The ops as torch sees them."""

import pytest
import slimtorch
import torch
from slimtorch.ops import (
    binary_conv,
    chain,
    codec,
    derivation,
    fields,
    fixed,
    gates,
    gpu_stages,
    layouts,
    library,
    scores,
    separable,
    signs,
    spread,
    stats,
)
from slimtorch.ops.method import Method


def binary_calls(device):
    x, each = torch.randn(2, 40, 5, 4, device=device), torch.rand(40, device=device)
    block = slimtorch.nn.BinarySeparableConv2d(40, 40, 3, 1, 1, device=device)
    first, last = slimtorch.freeze(block).stages()
    floats, specs = layouts.channels_innermost(x), first.spec.text() + last.spec.text()
    bits, _ = signs.pack_signs(floats, None, None, False)
    operands = (bits, floats, last.weight, last.terms, last.threshold, last.spec.text(), 0)
    window = block.depthwise.geometry()[1].text()
    trained = (t.clone().requires_grad_() for t in (x, block.depthwise.weight.detach(), each, each))
    return {
        signs.pack_signs: (floats, each, each, True),
        signs.unpack_signs: (bits, 40, floats, 0),
        signs.pack_weight: (x, False),
        layouts.relayout: (x, False),
        chain.binary_chain: (x, first.tensors() + last.tensors(), specs, 0, False),
        gpu_stages.binary_pointwise: (floats.clone(), bits.clone(), *operands),
        binary_conv.binary_conv_backward: (
            x,
            bits,
            torch.ones_like(block.depthwise.weight),
            window,
            True,
            True,
        ),
        binary_conv.binary_conv: (*trained, each, window, 3.0, 0, True),
    }


def separable_call(device):
    frozen = slimtorch.freeze(slimtorch.nn.SeparableBlock(5, 7, 3, 2, 1, device=device))
    x = torch.randn(2, 6, 4, 5, device=device).permute(0, 3, 1, 2)
    return x, *frozen.buffers(), frozen._text, False


def calls(device):
    x = torch.randn(2, 4, 64, device=device)
    settings = ([64], spread.channel_thresholds(x, 0.5, 1.0), 64, list(Method()), 7)
    table, data, _ = codec.encode(x, *settings)
    indices = torch.zeros(1, 1, 2, 2, 3, dtype=torch.int64, device=device)
    pooling = ([1, 4, 4], [1, 2, 2], [1, 2, 2], [0, 0, 0])
    gate, each = gates.pack_gate(x, 0, 6), torch.rand(4, device=device)
    terms = derivation.Derivation(each, each, each.repeat(2, 1), False, gate, (0.0, 6.0, 0.0))
    rated = (5, 7, torch.tensor(1, device=device), gate, each)
    boxed = x.view(2, 1, 4, 64, 1)
    pooled = stats.group_stats_op(boxed, [1, 3, 5])
    return {
        **binary_calls(device),
        separable.separable_conv: separable_call(device),
        codec.encode: (x, *settings),
        codec.decode: (x.clone(), *settings, table, data, None, *terms),
        fixed.encode_fixed: (x, *rated, False),
        fixed.decode_fixed: (x.clone(), *rated, fixed.encode_fixed(x, *rated, False)[0], *terms),
        gates.pack_gate: (x, 0.0, 1.0),
        gates.apply_gate: (x.clone(), gate, 0.0, 1.0, x),
        stats.group_stats_op: (boxed.clone().requires_grad_(), [1, 3, 5]),
        stats.group_stats_backward: (pooled + 1, boxed, pooled, [1, 3, 5]),
        spread.channel_deviations: (x,),
        scores.attention_norms: ([x, x.mT], 2),
        spread.channel_thresholds: (x, 0.5, 1.0),
        scores.filter_scores_op: (x.clone().requires_grad_(), each[:2].clone().requires_grad_(), 2),
        fields.pack_mask: (x, 0.0, 1.0),
        fields.unpack_mask: (x.clone(), fields.pack_mask(x, 0, 1), x.new_ones(2), x),
        fields.pack_indices: (indices, *pooling),
        fields.unpack_indices: (indices.clone(), *pooling, fields.pack_indices(indices, *pooling)),
    }


def test_every_op_passes_opcheck(device):
    defined = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("slimtorch::")}
    assert {op.name() for op in calls(device)} == defined
    torch.use_deterministic_algorithms(True)  # fills the unused end of a GPU's scratch buffer
    try:
        for op, arguments in calls(device).items():
            assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
    finally:
        torch.use_deterministic_algorithms(False)


def test_ops_refuse_buffers_of_the_wrong_size(device):
    arguments = list(calls(device)[codec.decode])
    arguments[6] = arguments[6][:0]
    with pytest.raises(RuntimeError, match="table must have 2 elements, got 0"):
        codec.decode(*arguments)


def test_group_stats_compiles_whole():
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    compiled = torch.compile(slimtorch.group_stats, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, (2, 2)), slimtorch.group_stats(x, (2, 2)))


def test_a_build_without_cuda_says_how_to_rebuild(monkeypatch):
    monkeypatch.setattr(library, "CUDA_BUILT", False)
    with torch.library._scoped_library("slimtorch", "FRAGMENT") as scoped:
        monkeypatch.setattr(library, "_library", scoped)
        op = library.define("probe(Tensor x) -> Tensor", torch.clone, torch.empty_like)
        with pytest.raises(RuntimeError, match=r"without its CUDA kernels.*pip install"):
            op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), torch.ones(1))
