"""The layers that conversion puts in the place of others, made from plain data."""

from collections import OrderedDict
from typing import Any

from torch import nn

from slimtorch.checks import check_choice, check_number
from slimtorch.graph.copying import REPLACED, clone
from slimtorch.graph.describing import describe_module
from slimtorch.nn.binary import Binary, BinarySeparableConv2d
from slimtorch.nn.blocks import BinaryBlock, BinaryLinear, Copy
from slimtorch.nn.separable import SeparableBlock

FORMS = ("separable", "binary separable", "binary", "folded", "children", "nothing", "copy")
_WINDOW = ("kernel_size", "stride", "padding", "dilation", "padding_mode")


def _layer(old: Any, form: str, options: dict[str, Any], factory: dict[str, Any]) -> nn.Module:
    if form == "nothing":
        return nn.Identity()
    if form == "copy":
        return Copy()
    if form == "children":
        return nn.Sequential(OrderedDict((n, clone(m)) for n, m in old.named_children()))
    if isinstance(old, nn.Linear):
        return BinaryLinear(
            options.pop("in_channels"), options.pop("out_channels"), **options, **factory
        )
    kind = (SeparableBlock, BinarySeparableConv2d, BinaryBlock, nn.Conv2d)[FORMS.index(form)]
    return kind(**{name: getattr(old, name) for name in _WINDOW}, **options, **factory)


def replacement(old: nn.Module, form: str, options: dict[str, Any], **factory: Any) -> nn.Module:
    """A layer to stand for `old`, on the meta device. It notes how `load` can make it again."""
    check_choice("form", form, FORMS)
    arguments = dict(options)
    eps = arguments.pop("eps", None)
    new = _layer(old, form, arguments, factory | {"device": "meta"})
    for module in new.modules():
        if isinstance(module, Binary):
            module.activation = None  # the model's own follows
        if isinstance(module, nn.BatchNorm2d) and eps is not None:
            module.eps = check_number("eps", eps)
    was = {key: value for key, value in describe_module(old).items() if key != "widths"}
    vars(new)[REPLACED] = {"was": was, "form": form, "options": options}
    return new.train(old.training)


def without(norm: nn.Module) -> nn.Module:
    """What is left of a norm that another layer has taken over."""
    return replacement(norm, "children" if any(True for _ in norm.children()) else "nothing", {})
