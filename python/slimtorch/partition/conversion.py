"""`convert`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from slimtorch.graph.copying import clone
from slimtorch.graph.tracing import first_line
from slimtorch.layer_selectors import Selector
from slimtorch.nn.folding import PAIR
from slimtorch.nn.replacements import replacement, without
from slimtorch.partition import weights
from slimtorch.partition.reshaping import reshaped
from slimtorch.partition.survey import Site, Survey
from slimtorch.partition.watching import run_replaced
from slimtorch.partition.zones import Choice, Options, choose, find_split, zones_of


class Conversion:
    """What becomes of each layer at one split."""

    def __init__(self, survey: Survey, split: int, options: Options) -> None:
        self.survey = survey  # of the model that is converted: with depth_to_width, a new one
        zones = zones_of(survey, split)
        self.choices = [choose(site, zones[site.name], options) for site in survey.sites]
        binary = [c.site for c in self.choices if c.is_binary and c.site.index is not None]
        if options.depth_to_width and binary:
            try:
                model = reshaped(survey, binary, options.depth_to_width)
                self.survey = Survey(model, survey.scope, survey.ignored)
            except Exception as error:
                raise ValueError(
                    f"depth_to_width must be 0 for this model, which does not run with other "
                    f"depths and widths; got {options.depth_to_width} ({first_line(error)})"
                ) from error
            left = {site.name: site for site in self.survey.sites}
            self.choices = [
                choose(left[site.name], zones[site.name], options)
                if site.name in left
                else Choice(site, zones[site.name], "removed")
                for site in survey.sites
            ]

    def _model(
        self, value: Callable[[Tensor], Tensor], fill: Callable[[nn.Module, Site], nn.Module]
    ) -> nn.Module:
        new: dict[int, nn.Module] = {}
        for choice in self.choices:
            if choice.arguments:
                old, norm = choice.site.module, choice.site.norm
                layer = replacement(old, choice.form, choice.arguments, dtype=old.weight.dtype)
                new[id(old)] = fill(layer, choice.site)
                if norm is not None:
                    new[id(norm)] = without(norm)
        light = clone(self.survey.model, lambda _, tensor: value(tensor), new)
        for choice in self.choices:
            if choice.form == "kept" and choice.folds_norm:
                for module in (choice.site.module, choice.site.norm):
                    vars(light.get_submodule(self.survey.name_of(module)))[PAIR] = choice.site.name
        return light

    def outline(self) -> nn.Module:
        """The converted model on the meta device."""
        return self._model(lambda tensor: tensor.to("meta"), lambda layer, _: layer)

    def model(self) -> nn.Module:
        light, scope = self._model(Tensor.clone, weights.filled), self.survey.scope
        run_replaced(scope.of(clone(light)), scope.example)
        return light


def convert(
    model: nn.Module,
    args: tuple[Any, ...] | Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    split: int | str | None = None,
    ignore: Selector | Iterable[Selector] = (),
    submodule: str | nn.Module | None = None,
    **options: Any,
) -> nn.Module:
    """A copy of a trained CNN whose hidden layers are separable up to `split`, and then binary.

    The input and output layers are kept. The copy needs training. `plan` says what it will be.

    args, kwargs: Example inputs. A batch of one is enough.
    split: The index of a convolution in the order of execution, or its name, or that of a module
        which starts with it. By default the binary zone takes the last 70% of the hidden weights.
    ignore: Modules, classes or names to keep.
    submodule: The part to convert, if the whole cannot be exported.

    The options, with their defaults:
    rank=1: The depthwise filters for each channel in the separable zone. 9 is exact for 3 x 3.
    depth_multiplier=1: The same in the binary zone.
    binary_input=True, shortcut=True: As in `BinarySeparableConv2d`.
    depth_to_width=0: The binary zone loses this share of its inner convolutions, and its channels
        grow by as much.
    """
    chosen = Options.of(options)
    survey = Survey.of(model, args, kwargs, ignore, submodule)
    return Conversion(survey, find_split(survey, split), chosen).model()
