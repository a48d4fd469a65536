"""The JSON in a file's metadata, and what it must be like whichever model it is loaded into."""

import json
import math
import reprlib
import zlib
from collections.abc import Callable
from typing import Any

from slimtorch.graph.widths import as_width
from slimtorch.nn.replacements import FORMS

VERSION = 2
GROWTH = 2  # the most by which `depth_to_width` multiplies a width


class FileError(ValueError):
    """Why a file cannot be loaded."""


class DamageError(FileError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"its metadata is damaged: {cause}")


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value < 2**31


def _is_shape(value: object) -> bool:
    return isinstance(value, list) and all(type(n) is int and 0 <= n < 2**63 for n in value)


Kind = tuple[str, Callable[[Any], bool]]
_TABLE: Kind = "a table", lambda value: isinstance(value, dict)
_TEXT: Kind = "a string", lambda value: isinstance(value, str)
_COUNT: Kind = "a positive integer", _is_count
_SHAPE: Kind = "a list of sizes", _is_shape
_WIDTH: Kind = "integers", lambda value: as_width(value) is not None
_FLAG: Kind = "true or false", lambda value: isinstance(value, bool)
_OPTIONS: dict[str, Kind] = {
    **dict.fromkeys(("in_channels", "out_channels", "groups", "depth_multiplier"), _COUNT),
    **dict.fromkeys(("norm", "bias", "binary_input", "shortcut"), _FLAG),
    "eps": ("0 or more", lambda value: type(value) in (int, float) and 0 <= value < math.inf),
}


def _get(where: str, table: dict[str, Any], key: str, kind: Kind) -> Any:
    if key not in table:
        raise DamageError(f"{where} lacks {key}")
    if not kind[1](value := table[key]):
        raise DamageError(f"{key:.200} in {where} must be {kind[0]}, got {reprlib.repr(value)}")
    return value


def _table_of(where: str, table: dict[str, Any], key: str, kind: Kind) -> dict[str, Any]:
    inner = _get(where, table, key, _TABLE)
    return {name: _get(f"{key} of {where}", inner, name, kind) for name in inner}


def is_resized(sizes: list[int], first: object, most: int = 0) -> bool:
    """Whether pruning and widening can make `sizes` of `first`. Any size up to `most` passes."""
    return (
        isinstance(first, list)
        and len(sizes) == len(first)
        and all(a == b or 0 < a <= max(GROWTH * b, most) for a, b in zip(sizes, first, strict=True))
    )


def _check_layer(where: str, entry: dict[str, Any]) -> None:
    _get(where, entry, "class", _TEXT)
    _get(where, entry, "settings", _TABLE)
    original = _table_of(where, entry, "original", _WIDTH)
    for name, shape in _table_of(where, entry, "shapes", _SHAPE).items():
        if name in original and not is_resized(shape, original[name]):
            now, first = map(reprlib.repr, (shape, original[name]))
            raise DamageError(f"{name:.200} in {where} cannot have gone from {first} to {now}")


def _check_note(where: str, note: dict[str, Any]) -> None:
    _check_layer(f"what {where} replaced", _get(where, note, "was", _TABLE))
    _get(where, note, "form", (f"one of {FORMS}", FORMS.__contains__))
    for name in (options := _get(where, note, "options", _TABLE)):
        if name not in _OPTIONS:
            raise DamageError(f"{where} has the unknown option {name:.200}")
        _get(f"options of {where}", options, name, _OPTIONS[name])


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _checksum(header: dict[str, Any]) -> str:
    return f"{zlib.crc32(compact(header).encode()):08x}"


def as_text(modules: dict[str, Any], orders: dict[str, Any]) -> str:
    header = {"version": VERSION, "modules": modules, "orders": orders}
    return compact(header | {"checksum": _checksum(header)})


def parse(text: str) -> dict[str, Any]:
    try:
        header = json.loads(text)
        stated = header.pop("checksum", None) if isinstance(header, dict) else None
        is_intact = stated is None or stated == _checksum(header)
    except (ValueError, RecursionError) as error:
        raise DamageError(f"it is not JSON ({error})") from None
    if not isinstance(header, dict):
        raise DamageError(f"it must be a table, got {reprlib.repr(header)}")
    if (version := _get("the header", header, "version", _COUNT)) > VERSION:
        raise FileError(
            f"it has format version {version}, and this slimtorch reads up to {VERSION}. "
            "Upgrade slimtorch"
        )
    if not is_intact:
        raise DamageError("it does not match its checksum")
    _table_of("the header", header, "orders", _SHAPE)
    for path, entry in _table_of("the header", header, "modules", _TABLE).items():
        where = f"module {path:.200}" if path else "the model"
        _check_layer(where, entry)
        _get(where, entry, "widths", _TABLE)
        if "pair" in entry:
            _get(where, entry, "pair", _TEXT)
        if "replaced" in entry:
            _check_note(where, _get(where, entry, "replaced", _TABLE))
    return header
