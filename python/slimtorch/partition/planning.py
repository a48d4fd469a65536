"""`plan`: sizes come from freezing the converted model on the meta device."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from slimtorch.checks import check_integer
from slimtorch.graph.copying import stored_tensors
from slimtorch.graph.dataflow import Step, alive_bytes
from slimtorch.layer_selectors import Selector
from slimtorch.nn.freezing import freeze
from slimtorch.partition.conversion import Conversion
from slimtorch.partition.report import Plan, Row
from slimtorch.partition.survey import Site, Survey
from slimtorch.partition.zones import Choice, Options, all_splits, find_split
from slimtorch.serialization.files import file_bytes


def _bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in stored_tensors(module).values())


def _own_bytes(site: Site) -> int:
    """A module that calls a functional convolution may hold other layers too."""
    own = [*site.module.parameters(recurse=False), *site.module.buffers(recurse=False)]
    return sum(tensor.nbytes for tensor in own) + (0 if site.norm is None else _bytes(site.norm))


def _inner_values(choice: Choice, step: Step) -> int:
    """What lies between a depthwise convolution and its pointwise one."""
    if "depth_multiplier" not in (arguments := choice.arguments):
        return 0
    pixels = math.prod(step.shape) // arguments["out_channels"]
    return pixels * arguments["in_channels"] * arguments["depth_multiplier"]


def _operations(choice: Choice) -> int:
    total, layer = 0, choice.site.module
    for step in choice.site.steps:
        if inner := _inner_values(choice, step):
            total += inner * (math.prod(layer.kernel_size) + layer.out_channels // layer.groups)
        else:
            total += step.macs or 0
    return total


def _peaks(survey: Survey, choices: list[Choice]) -> dict[Site, int]:
    """The most that is alive from each layer up to the next."""
    of_step = {step: choice for choice in choices for step in choice.site.steps}
    folded = {s.users[0] for s, c in of_step.items() if c.folds_norm}
    peaks: dict[Site, int] = {}
    site = survey.sites[0]
    for step, alive in alive_bytes(survey.steps, folded).items():
        if choice := of_step.get(step):
            site = choice.site
            alive += _inner_values(choice, step) * step.nbytes // max(math.prod(step.shape), 1)
        peaks[site] = max(peaks.get(site, 0), alive)
    return peaks


def frozen_file_bytes(conversion: Conversion) -> int:
    return file_bytes(freeze(conversion.outline()))


def _plan_of(survey: Survey, split: int, options: Options) -> Plan:
    conversion = Conversion(survey, split, options)
    frozen, peaks = freeze(conversion.outline()), _peaks(conversion.survey, conversion.choices)
    rows = []
    for site, choice in zip(survey.sites, conversion.choices, strict=True):
        nbytes = ops = 0
        if choice.form != "removed":
            ops, is_new = _operations(choice), choice.arguments or choice.folds_norm
            nbytes = _bytes(frozen.get_submodule(site.name)) if is_new else _own_bytes(choice.site)
        binary_ops = ops * (choice.is_binary and options.binary_input)
        rows.append(
            Row(
                site.name, site.index, choice.zone, choice.form, choice.reason, _own_bytes(site),
                nbytes, peaks.get(choice.site, 0), ops - binary_ops, binary_ops,
            )
        )  # fmt: skip
    return Plan(
        split, tuple(rows), _bytes(frozen), file_bytes(frozen), _bytes(survey.model),
        file_bytes(survey.model), max(alive_bytes(survey.steps).values()),
        sum(step.macs or 0 for step in survey.steps), None, None,
    )  # fmt: skip


def splits_that_fit(survey: Survey, options: Options, max_bytes: int) -> tuple[int, ...]:
    """The first and the last split bound the others' sizes. Only close calls are planned."""
    splits, ratio = all_splits(survey), options.depth_to_width
    ends = [
        _plan_of(survey, s, replace(options, depth_to_width=0)) for s in (splits[0], splits[-1])
    ]
    rests = [end.file_bytes - sum(row.weight_bytes for row in end.rows) for end in ends]
    spread, fits = max(rests) - min(rests), []
    for split in splits:
        indices = [row.index for row in ends[0].rows]
        start = indices.index(split) if split in indices else indices.index(split - 1) + 1
        floats = sum(row.weight_bytes for row in ends[1].rows[:start])
        binary = sum(row.weight_bytes for row in ends[0].rows[start:])
        least = floats + (0 if ratio else binary + min(rests) - spread)
        most = floats + (binary + max(rests) + spread) * (1 + ratio) ** 2
        if least <= max_bytes and (
            most <= max_bytes or frozen_file_bytes(Conversion(survey, split, options)) <= max_bytes
        ):
            fits.append(split)
    return tuple(fits)


def plan(
    model: nn.Module,
    args: tuple[Any, ...] | Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    split: int | str | None = None,
    max_bytes: int | None = None,
    ignore: Selector | Iterable[Selector] = (),
    submodule: str | nn.Module | None = None,
    **options: Any,
) -> Plan:
    """What `convert` with the same arguments, and then `freeze`, will make. Nothing is trained.

    max_bytes: A limit on the file. `fits` then lists the splits within it. With no `split`, the
        plan is that of the last of them, or of split 1 if none fits.
    """
    chosen = Options.of(options)
    if max_bytes is not None:
        check_integer("max_bytes", max_bytes, 1)
    survey = Survey.of(model, args, kwargs, ignore, submodule)
    index = find_split(survey, split)
    fits = None if max_bytes is None else splits_that_fit(survey, chosen, max_bytes)
    if split is None and fits is not None:
        index = max(fits, default=1)
    return replace(_plan_of(survey, index, chosen), max_bytes=max_bytes, fits=fits)
