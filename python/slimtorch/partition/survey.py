"""A model's layers in the order of execution, with what conversion must know of each."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from slimtorch.graph.copying import REPLACED, clone
from slimtorch.graph.dataflow import Step, beyond_a_layer, steps_of
from slimtorch.graph.scope import Scope, find_scope, selected, unwrapped
from slimtorch.graph.tracing import Example, traces
from slimtorch.layer_selectors import Selector
from slimtorch.nn import SeparableBlock
from slimtorch.nn.frozen import is_hooked
from slimtorch.partition.watching import Seen, watch

_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm)
_WIDTHS = {"in_channels", "out_channels", "in_features", "out_features"}  # new layers have them too


@dataclass(eq=False)
class Site:
    """A module that runs a convolution or a linear layer."""

    name: str
    module: Any
    steps: list[Step] = field(default_factory=list)  # its calls in eval mode
    index: int | None = None  # among the convolutions that run in eval mode
    end: str | None = None  # "input" or "output"
    norm: Any = None  # the BatchNorm that takes its output and nothing else
    obstacle: str = ""  # why it cannot be replaced
    seen: Seen = field(default_factory=Seen)


def _is_returned(step: Step) -> bool:
    """Whether the model gives this result, with no other mixed in."""
    waiting = [step]
    while waiting and not waiting[-1].is_output:
        waiting += [u for u in waiting.pop().users if len(u.inputs) == 1 and u.macs is None]
    return bool(waiting)


def _has_own_forward(module: nn.Module, kind: type) -> bool:
    return any(
        name in vars(module) or getattr(type(module), name, None) is not getattr(kind, name, None)
        for name in ("forward", "_conv_forward")
    )


def _ends_in_its_children(norm: Any) -> bool:
    """Whether it is a plain BatchNorm and then its children in turn, as timm's norms are."""
    if type(norm) in _NORMS:
        return "forward" not in vars(norm)
    if any(True for child in norm.children() for _ in child.parameters()):
        return False
    norm = clone(norm).eval()
    x = torch.linspace(-9, 9, 8 * norm.num_features).view(2, -1, 2, 2).to(norm.weight)
    with torch.no_grad(), contextlib.suppress(Exception):
        plain = nn.BatchNorm2d.forward(norm, x)
        return torch.equal(norm(x), functools.reduce(lambda x, f: f(x), norm.children(), plain))
    return False


class Survey:
    def __init__(self, model: nn.Module, scope: Scope, ignored: Iterable[str]) -> None:
        self.model, self.scope, self.ignored = model, scope, frozenset(ignored)
        self._part = scope.of(model)
        self._names = {id(module): name for name, module in model.named_modules()}
        self._modules = dict(self._part.named_modules(remove_duplicate=False))
        self._owners = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
        self._shared = {id(self._part.get_parameter(name)) for name in scope.shared}
        every = [steps_of(trace) for trace in traces(self._part, scope.example)]
        self.steps = every[0]
        self.sites: list[Site] = []
        for steps in every:
            self._add(steps, in_eval=steps is self.steps)
        self.convolutions = [s for s in self.sites if s.steps and s.steps[0].op != "linear"]
        if not self.convolutions:
            raise ValueError(f"model must run a convolution, got {type(model).__name__} with none")
        for index, site in enumerate(self.convolutions):
            site.index = index
        self._inspect([step for steps in every for step in steps])

    @classmethod
    def of(
        cls,
        model: nn.Module,
        args: tuple[Any, ...] | Tensor,
        kwargs: Mapping[str, Any] | None,
        ignore: Selector | Iterable[Selector],
        submodule: str | nn.Module | None,
    ) -> "Survey":
        model, example = unwrapped("model", model), Example.of(args, kwargs)
        if done := next((n for n, m in model.named_modules() if REPLACED in vars(m)), None):
            raise ValueError(f"model must be an original, got one whose {done} is converted")
        inside = {inner for m in selected("ignore", model, ignore) for inner in m.modules()}
        ignored = [name for name, module in model.named_modules() if module in inside]
        return cls(model, find_scope(model, example, submodule), ignored)

    def module_at(self, path: str) -> nn.Module:
        """By its path in the traced part. One that is made during `forward` has its maker's."""
        return self._modules.get(path) or self._modules.get(path.rpartition(".")[0], self._part)

    def name_of(self, module: nn.Module) -> str:
        return self._names[id(module)]

    def _owner(self, step: Step) -> nn.Module:
        return self.module_at(step.paths[-1])

    def _add(self, steps: list[Step], in_eval: bool) -> None:
        """A layer that runs only in training goes behind the one that ran before it."""
        inner = beyond_a_layer(steps, lambda step: step.inputs)
        feeding = beyond_a_layer(reversed(steps), lambda step: step.users)
        known, place = {site.module: site for site in self.sites}, 0
        for step in (step for step in steps if step.macs is not None):
            if (module := self._owner(step)) not in known:
                known[module] = Site(self.name_of(module), module)
                self.sites.insert(len(self.sites) if in_eval else place, known[module])
            site = known[module]
            if in_eval:
                site.steps.append(step)
            else:
                place = self.sites.index(site) + 1
            if in_eval or not site.steps:
                if step not in inner:
                    site.end = site.end or "input"
                elif step not in feeding or _is_returned(step):
                    site.end = site.end or "output"

    def _obstacle(self, module: Any, seen: Seen) -> str:
        if is_hooked(module):
            return "has forward hooks"
        if nn.utils.parametrize.is_parametrized(module):
            return "its weight is computed"
        own = list(map(id, module.parameters(recurse=False)))
        if any(self._owners[p] > 1 or p in self._shared for p in own):
            return "shares its weights"
        if read := sorted(seen.read - _WIDTHS):
            return f"the model reads its {read[0]}"
        return "" if seen.calls else "is not called as a module"

    def _kind_obstacle(self, site: Site) -> str:
        if site.name in self.ignored:
            return "is ignored"
        kind = next((k for k in (nn.Conv2d, nn.Linear) if isinstance(site.module, k)), None)
        if kind is None:
            is_layer = isinstance(site.module, nn.modules.conv._ConvNd)
            return f"is a {type(site.module).__name__}" if is_layer else "is a functional call"
        if _has_own_forward(site.module, kind):
            return f"{type(site.module).__name__} has its own forward"
        parent = self.model.get_submodule(site.name.rpartition(".")[0])
        return "is converted already" if isinstance(parent, SeparableBlock) else ""

    def _inspect(self, steps: list[Step]) -> None:
        """Finds each layer's norm, and what stands in the way of replacing either."""
        after: dict[nn.Module, set[Any]] = {}
        before: dict[nn.Module, set[Any]] = {}
        for step in steps:
            if step.macs is not None:
                is_normed = [user.op for user in step.users] == [
                    "batch_norm"
                ] and not step.is_output
                norm = self._owner(step.users[0]) if is_normed else None
                after.setdefault(self._owner(step), set()).add(norm)
            elif step.op == "batch_norm":
                source = step.inputs[0]
                layer = None if source.macs is None else self._owner(source)
                before.setdefault(self._owner(step), set()).add(layer)
        for site in self.sites:
            site.obstacle, [norm, *others] = self._kind_obstacle(site), after[site.module]
            is_plain = isinstance(norm, _NORMS) and norm.affine and norm.track_running_stats
            if is_plain and not (others or site.obstacle) and before[norm] == {site.module}:
                fits = isinstance(site.module, nn.Conv2d) and self.name_of(norm) not in self.ignored
                site.norm = norm if fits and _ends_in_its_children(norm) else None
        free = [site for site in self.sites if not site.obstacle]
        paths = {module: path for path, module in self._part.named_modules()}
        watched = [m for site in free for m in (site.module, site.norm) if m is not None]
        seen = watch(self._part, self.scope.example, (paths[module] for module in watched))
        for site in free:
            site.seen = seen[paths[site.module]]
            site.obstacle = self._obstacle(site.module, site.seen)
            if site.norm is not None and self._obstacle(site.norm, seen[paths[site.norm]]):
                site.norm = None
