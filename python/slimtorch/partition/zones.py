"""The split, and the form that each layer takes in its zone."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from slimtorch.checks import check_flag, check_integer, check_number
from slimtorch.ops.library import FLOAT_DTYPES
from slimtorch.partition.survey import Site, Survey

BINARY_SHARE = 0.7  # of the hidden layers' weights, which the default split leaves behind it
LARGE = 4096  # weights, from which a Linear is converted


@dataclass(frozen=True)
class Options:
    """As `convert` describes them."""

    rank: int = 1
    depth_multiplier: int = 1
    binary_input: bool = True
    shortcut: bool = True
    depth_to_width: float = 0.0

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        values = asdict(cls())
        if unknown := next((name for name in given if name not in values), None):
            raise TypeError(f"options must be among {', '.join(values)}, got {unknown}")
        values |= given
        for name in ("rank", "depth_multiplier"):
            values[name] = check_integer(name, values[name], 1)
        for name in ("binary_input", "shortcut"):
            values[name] = check_flag(name, values[name])
        ratio = values["depth_to_width"] = check_number("depth_to_width", values["depth_to_width"])
        if not 0 <= ratio < 1:
            raise ValueError(f"depth_to_width must be from 0 to below 1, got {ratio}")
        return cls(**values)


@dataclass(frozen=True)
class Choice:
    site: Site
    zone: str
    form: str = "kept"
    reason: str = ""  # why the form is not the zone's
    arguments: dict[str, Any] = field(default_factory=dict)  # of the new layer

    @property
    def is_binary(self) -> bool:
        return self.form.startswith("binary")

    @property
    def folds_norm(self) -> bool:
        """Whether the frozen layer does the work of the norm behind it."""
        return self.site.norm is not None and not self.site.obstacle


def all_splits(survey: Survey) -> range:
    """From all hidden convolutions binary, to none."""
    return range(1, len(survey.convolutions) + 1)


def _default_split(survey: Survey) -> int:
    hidden = [site for site in reversed(survey.sites) if not (site.end or site.obstacle)]
    behind = list(itertools.accumulate(site.module.weight.numel() for site in hidden))
    for site, count in zip(hidden, behind, strict=True):
        if count >= BINARY_SHARE * behind[-1]:
            before = survey.sites[: survey.sites.index(site)]
            return max(sum(other.index is not None for other in before), 1)
    return 1


def find_split(survey: Survey, split: object, name: str = "split") -> int:
    count = len(survey.convolutions)
    if split is None:
        return _default_split(survey)
    if isinstance(split, str):
        module = dict(survey.model.named_modules(remove_duplicate=False)).get(split or "?")
        inside = set(module.modules()) if module is not None else set()
        index = next((i for i, s in enumerate(survey.convolutions) if s.module in inside), None)
        if index is None:
            raise ValueError(
                f"{name} must name a convolution that runs, such as "
                f"{survey.convolutions[-1].name!r}, or a module that holds one, got {split!r}"
            )
    else:
        index = check_integer(name, split, 1 - count)
        index += count * (index < 0)
    if index not in all_splits(survey):
        raise ValueError(
            f"{name} must be a convolution from 1 to {count - 1}, as 0 is the input layer, or "
            f"{count} for none; got {split!r}"
        )
    return index


def zones_of(survey: Survey, split: int) -> dict[str, str]:
    """With no convolution behind the split, the binary zone starts behind the last one."""
    first = survey.convolutions[min(split, len(survey.convolutions) - 1)]
    start = survey.sites.index(first) + (split == len(survey.convolutions))
    return {
        site.name: site.end or ("separable" if place < start else "binary")
        for place, site in enumerate(survey.sites)
    }


def _sizes(site: Site) -> dict[str, Any]:
    layer = site.module
    if isinstance(layer, nn.Linear):
        return {"in_channels": layer.in_features, "out_channels": layer.out_features}
    sizes = {name: getattr(layer, name) for name in ("in_channels", "out_channels", "groups")}
    return sizes | ({} if site.norm is None else {"eps": site.norm.eps})


def _is_dense(layer: Any) -> bool:
    return layer.weight.ndim == 4 and layer.weight[0, 0].numel() > 1 < layer.weight.size(1)


def _separable(site: Site, zone: str, options: Options, reason: str = "") -> Choice:
    layer = site.module
    if not _is_dense(layer):
        kind = "depthwise" if layer.weight[0, 0].numel() > 1 else "pointwise"
        return Choice(site, zone, reason=reason or f"is {kind} already")
    taps, filters = math.prod(layer.kernel_size), layer.out_channels // layer.groups
    if taps + filters >= taps * filters:
        return Choice(site, zone, reason=reason or "would be no smaller")
    arguments = {
        "depth_multiplier": min(options.rank, taps, filters),
        "norm": site.norm is not None,
        "bias": site.norm is None and layer.bias is not None,
    }
    return Choice(site, zone, "separable", reason, _sizes(site) | arguments)


def choose(site: Site, zone: str, options: Options) -> Choice:
    layer = site.module
    if zone in ("input", "output"):
        return Choice(site, zone)
    if site.obstacle:
        return Choice(site, zone, reason=site.obstacle)
    if zone == "separable":
        return _separable(site, zone, options)
    if len(site.steps) > 1:  # its thresholds and norms would mix the statistics of the calls
        return _separable(site, zone, options, "runs more than once")
    if isinstance(layer, nn.Linear) and layer.weight.numel() < LARGE:
        return Choice(site, zone, reason=f"has under {LARGE} weights")
    if layer.weight.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"model must be float32, bfloat16 or float16, got {layer.weight.dtype} in {site.name}"
        )
    arguments = _sizes(site) | {"binary_input": options.binary_input, "shortcut": options.shortcut}
    # Only a depthwise kernel pools its shortcut, so a pointwise layer with a stride gets one.
    is_strided = layer.weight.ndim == 4 and layer.weight.size(1) > 1 and layer.stride != (1, 1)
    if not (_is_dense(layer) or (is_strided and options.shortcut)):
        return Choice(site, zone, "binary", "", arguments)
    arguments["depth_multiplier"] = options.depth_multiplier if _is_dense(layer) else 1
    return Choice(site, zone, "binary separable", "", arguments)
