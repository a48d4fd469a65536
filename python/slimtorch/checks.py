"""Checks of arguments. Each error names the argument and what arrived."""

import numbers
from collections.abc import Mapping, Sequence

from torch import nn


def check_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def check_integer(name: str, value: object, least: int) -> int:
    if type(value) is int and value >= least:  # spares the slow test against an abstract class
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be {least} or more, got {value!r}")
    return int(value)


def check_choice(name: str, value: object, options: Sequence[object]) -> int:
    """Returns the value's place among the options."""
    if value not in options:
        raise ValueError(f"{name} must be one of {options}, got {value!r}")
    return options.index(value)


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def check_function(name: str, value: object) -> None:
    """Or None."""
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function, got {value!r}")


def check_module(name: str, value: object) -> None:
    if not isinstance(value, nn.Module):
        raise TypeError(f"{name} must be an nn.Module, got {type(value).__name__}")


def check_state(state: object, owner: str, keys: set[str], version: int) -> None:
    """That `state` is what `owner.state_dict()` gives, at this version."""
    if not isinstance(state, Mapping) or not {"version", *keys} <= set(state):
        got = f"keys {list(state)[:4]}" if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(f"state must come from {owner}.state_dict(), got {got}")
    if state["version"] != version:
        raise ValueError(
            f"state has version {state['version']!r}, and this slimtorch reads version "
            f"{version}: upgrade slimtorch"
        )
