"""Inductor's partitioner inside a context: rewrites the joint graph, then has torch split it."""

import contextlib
import copy
import functools
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, ImportSource
from torch._guards import Source, TracingContext, detect_fake_mode
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch.fx import GraphModule, Node

from slimtorch.activations import compiled
from slimtorch.activations.compiled import budget
from slimtorch.activations.compiled.calls import PACKERS
from slimtorch.activations.compiled.graph import Joint, hint, results, value
from slimtorch.activations.compiled.policy import Plan
from slimtorch.activations.compiled.rewrite import Rewrite, merge_casts
from slimtorch.activations.planner import Planner

Halves = tuple[GraphModule, GraphModule]

_lock = threading.Lock()
_open = 0  # contexts, in all threads


@functools.cache
def _version() -> str:
    """Of the code that cached graphs depend on."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _guarded_ratio() -> float | None:
    """The ratio in force. The frame being compiled will run only when it is the same."""
    if TracingContext.try_get() is not None:
        source: Source = ImportSource("slimtorch")
        for name in ("activations", "compiled", "ratio"):
            source = AttrSource(source, name)
        install_guard(CallFunctionNoArgsSource(source).make_guard(GuardBuilder.CONSTANT_MATCH))
    return compiled.ratio()


class Partitioner(CustomPartitionerFn):
    """Where no ratio is in force, it is the partitioner that it replaced."""

    def __init__(self, replaced: CustomPartitionerFn | None) -> None:
        self.replaced = replaced

    def uuid(self) -> object:
        """Part of the keys of the disk caches. After a hit this is the only method that has run."""
        return _guarded_ratio(), _version(), self.replaced and self.replaced.uuid()

    def __call__(self, gm: GraphModule, joint_inputs: Sequence[object], **kwargs: Any) -> Halves:
        # Slow to import, and a context that compiles nothing has no use for it.
        from torch._functorch.partitioners import min_cut_rematerialization_partition

        outputs = kwargs.pop("num_fwd_outputs")

        def split(module: GraphModule, outputs: int) -> Halves:
            partition: Any = self.replaced or min_cut_rematerialization_partition
            return partition(module, joint_inputs, num_fwd_outputs=outputs, **kwargs)

        if not (ratio := _guarded_ratio()):
            return split(gm, outputs)
        inputs: Any = joint_inputs[0] if isinstance(joint_inputs, tuple) else None
        weights = kwargs.get("static_lifetime_input_indices") or ()
        module = GraphModule(gm, copy.deepcopy(gm.graph))
        plain = split(gm, outputs)
        if inputs is None:
            return plain
        merge_casts(module)
        joint = Joint(module.graph, outputs, inputs, set(weights))
        before = budget.total(plain[0], outputs)
        return _compress(module, joint, outputs, split, before, ratio) or plain


def _compress(
    module: GraphModule,
    joint: Joint,
    outputs: int,
    split: Callable[[GraphModule, int], Halves],
    before: budget.Bytes,
    ratio: float,
) -> Halves | None:
    """None if that would hold no less than the `before` bytes of the plain graph."""
    plan = Plan(joint)
    fake_mode = detect_fake_mode(
        [value(node) for node in module.graph.find_nodes(op="placeholder")]
    )
    if fake_mode is None or not (plan.stored or plan.masks):
        return None
    with fake_mode, enable_python_dispatcher():
        saved = Rewrite(module, joint, plan).saved
    # The partitioner would move the packing into backward, unless forward has to return it.
    _splice_results(module, slice(outputs, outputs), saved)
    forward, backward = split(module, outputs + len(saved))
    _splice_results(forward, slice(outputs, outputs + len(saved)), [])
    least = budget.total(forward, outputs)
    if hint(least) >= hint(before) or any(node.target in PACKERS for node in backward.graph.nodes):
        return None
    with fake_mode, enable_python_dispatcher():
        budget.spend(forward, backward, outputs, Planner(ratio).allows(hint(before)))
    budget.report(forward, outputs, before, least, plan.reasons())
    forward.recompile()
    backward.recompile()
    return forward, backward


def _splice_results(module: GraphModule, place: slice, nodes: list[Node]) -> None:
    output, values = module.graph.output_node(), results(module.graph)
    for key in output.meta.keys() & {"desc", "output_stack_traces"}:
        output.meta[key] = list(output.meta[key])
        output.meta[key][place] = [None] * len(nodes)
    values[place] = nodes
    output.args = (tuple(values),)


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """In torch 2.11 threads share Inductor's settings, so only the last to leave restores them."""
    global _open
    with _lock:
        _open += 1
        if not isinstance(config.custom_partitioner_fn, Partitioner):
            config.custom_partitioner_fn = Partitioner(config.custom_partitioner_fn)
    try:
        yield
    finally:
        with _lock:
            _open -= 1
            if not _open and isinstance(config.custom_partitioner_fn, Partitioner):
                config.custom_partitioner_fn = config.custom_partitioner_fn.replaced
