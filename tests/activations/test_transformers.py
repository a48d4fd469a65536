"""Attention, and unmodified models of other libraries."""

import gc

import pytest
import slimtorch
import timm
import torch
import torch.nn.functional as F
import torchvision
from slimtorch.activations import measure
from steps import compare, gradients, images, leaf, project
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.filterwarnings("ignore::slimtorch.LowSavingWarning")


@pytest.mark.parametrize("settings", [{}, {"ratio": 100}])
@pytest.mark.parametrize("sharpness", [1, 3])
@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"dropout_p": 0.2}, {"scale": 0.1, "enable_gqa": True}]
)
def test_attention_stays_close_when_it_is_sharp(device, options, sharpness, settings):
    x = leaf(2, 96, 3, 4, 32, device=device)

    def loss():
        q, k, v = (x * sharpness).permute(2, 0, 3, 1, 4)
        heads = 2 if "enable_gqa" in options else 4
        return project(F.scaled_dot_product_attention(q, k[:, :heads], v[:, :heads], **options))

    [error], report = compare(loss, [x], **settings)
    assert 0 < error < (0.25 if settings and sharpness > 1 else 0.13)
    assert report.ratio > 3.5


@pytest.mark.parametrize("settings", [{}, {"ratio": 100}])
@pytest.mark.parametrize("sharpness", [1, 10])
def test_a_softmax_stays_close_when_it_is_peaked(device, sharpness, settings):
    scores, values = leaf(8, 96, 96, device=device), leaf(8, 96, 64, device=device)
    layer, future = nn.Linear(64, 8).to(device), torch.ones(96, 96, device=device).triu(1) > 0

    def loss():
        weights = (scores * sharpness).masked_fill(future, -torch.inf).softmax(-1)
        return project(layer(weights @ (values + 0)))

    errors, report = compare(loss, [scores, values], **settings)
    assert 0 < max(errors) < (0.25 if settings else 0.12)
    assert report.ratio > 5


def test_attention_is_recomputed_by_the_backend_of_its_forward(device):
    x = leaf(2, 4, 64, 32, device=device)

    def loss():
        with sdpa_kernel(SDPBackend.MATH):
            h = x + 0
            return project(F.scaled_dot_product_attention(h, h, h))

    assert 0 < compare(loss, [x])[0][0] < 0.1


def test_attention_with_a_learned_bias_inside_a_checkpoint(device):
    x, bias = leaf(2, 4, 64, 32, device=device), leaf(4, 64, 64, device=device)

    def attend():
        return F.scaled_dot_product_attention(x + 0, x + 1, x + 2, attn_mask=bias * 2)

    assert 0 < max(compare(lambda: project(attend()), [x, bias])[0]) < 0.1
    inside = compare(
        lambda: project(torch.utils.checkpoint.checkpoint(attend, use_reentrant=False)), [x, bias]
    )
    assert max(inside[0]) < 1e-6


def test_attention_leaves_no_garbage():
    layer, x = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), leaf(4, 32, 64)
    counts = []
    gc.collect()
    gc.disable()
    try:
        for step in range(6):
            with slimtorch.compress_activations(ratio=5):
                loss = layer(x + 1).sum()
            if step % 2:
                loss.backward()
            del loss
            counts.append(sum(o.numel() for o in gc.get_objects() if type(o) is torch.Tensor))
    finally:
        gc.enable()
    assert counts[5] == counts[3]


@pytest.mark.parametrize("settings", [{}, {"ratio": 24}])
def test_cross_entropy_is_exact(device, settings):
    x, labels = leaf(64, 512, device=device), torch.arange(64, device=device)
    assert compare(lambda: F.cross_entropy(x * 20, labels), [x], **settings)[0] == [0]


def language_model(kind, attention):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "hidden_size": 128,
    }
    config = transformers.AutoConfig.for_model(kind, **sizes, intermediate_size=384)
    return transformers.AutoModel.from_config(config, attn_implementation=attention)


def error_and_saving(model, forward, **settings):
    leaves = [p for p in model.train().parameters() if p.requires_grad]
    saved, results = slimtorch.compress_activations(**settings), []
    for context in (slimtorch.compress_activations(enabled=False), saved):
        torch.manual_seed(1)
        with context:
            loss = project(forward().float())
        found = torch.autograd.grad(loss, leaves, materialize_grads=True)
        results.append((loss, dict(enumerate(found))))
    assert torch.equal(results[0][0], results[1][0])
    return max(measure.gradient_error(results[1][1], results[0][1])), saved.report().ratio


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_hugging_face_models(device, kind, attention):
    model, ids = language_model(kind, attention).to(device), torch.randint(100, (4, 64)).to(device)
    mask = (torch.arange(64) < torch.tensor([[64], [50], [9], [64]])).to(device)
    error, saving = error_and_saving(model, lambda: model(ids, attention_mask=mask)[0])
    assert error < 0.3  # at random weights a gradient is itself noise, and nothing averages out
    assert saving > 8


@pytest.mark.parametrize("autocast", [False, True])
def test_a_llama_with_lora_in_bfloat16(device, autocast):
    peft = pytest.importorskip("peft")
    base = language_model("llama", "sdpa").to(device, torch.float32 if autocast else torch.bfloat16)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.1)
    model, ids = peft.get_peft_model(base, config), torch.randint(100, (4, 64), device=device)

    def forward():
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return model(ids, use_cache=False)[0]

    error, saving = error_and_saving(model, forward)
    assert error < 0.2
    assert saving > 6


@pytest.mark.parametrize(
    "make",
    [
        lambda: timm.create_model("vit_tiny_patch16_224", img_size=96, depth=6),
        lambda: timm.create_model("convnextv2_atto"),
        lambda: torchvision.models.VisionTransformer(96, 16, 6, 4, 128, 512),
        lambda: torchvision.models.SwinTransformer([4, 4], 64, [2, 2], [2, 4], [6, 6]),
    ],
)
def test_vision_models(device, make):
    model, x = make().to(device), images(device, 4, 96)
    for parameter in model.parameters():
        if not parameter.any():
            nn.init.normal_(parameter, std=0.02)
    error, saving = error_and_saving(model, lambda: model(x))
    assert error < 0.2
    assert saving > 7.5


def test_a_patched_attention_function_is_the_one_that_runs(monkeypatch):
    layer, x = nn.MultiheadAttention(32, 4), leaf(16, 4, 32)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, k, v, *_: v * 2)
    losses = [
        gradients(lambda: project(layer(x, x, x, need_weights=False)[0]), [x], context)[0]
        for context in (None, slimtorch.compress_activations())
    ]
    assert torch.equal(*losses)


@pytest.mark.parametrize("settings", [{}, {"ratio": 8}])
@pytest.mark.parametrize("shape", [(4, 1, 1), (4, 4, 64, 1), (4, 4, 64, 64)])
def test_masked_scores_never_swamp_the_gradient_of_a_factor(shape, settings):
    scores, factor = leaf(4, 4, 64, 64), torch.ones(shape, requires_grad=True)
    layer, future = nn.Linear(64, 8), torch.ones(64, 64).triu(1).bool()

    def loss():
        return project(layer(((scores * 2).masked_fill(future, -1e9) * (factor + 0)).softmax(-1)))

    assert compare(loss, [factor], **settings)[0][0] < 0.3
