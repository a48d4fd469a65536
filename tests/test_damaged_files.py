"""A damaged model file gives a ValueError that names the cause, or a model that runs.

Only a file with no checksum can give a model whose layers disagree, and torch then says so.
Under the sanitizers these tests also show that no access strays.
"""

import contextlib
import copy
import functools
import json
import math
import random
import re

import pytest
import safetensors.torch
import slimtorch
import torch
from conftest import SANITIZED
from convertible import sample_original
from prunable import chain
from slimtorch.graph.copying import stored_tensors
from slimtorch.serialization.description import describe
from test_model_files import frozen_original, original
from toolkit import ROOT, memory_cap

X = torch.arange(192.0).view(1, 3, 8, 8).sin()
ORIGINALS = {
    "plain": lambda: chain(4, 4),
    "model-1": original,
    "converted-2": sample_original,
    "frozen-1": frozen_original,
    "frozen-2": sample_original,
}
NUMBERS = [-1, 0, 1, 2, 3, 65, 2**16, 2**22, 2**30, 2**40, 2**62, 2**63, 2**70, -(2**63)]
JUNK = [None, "", "binary", "x" * 9999, 1.5, math.nan, True, [], [2**15] * 2, {}, {"a": 1}, "DEEP"]
KEYS = ["padding", "stride", "groups", "device", "weight", "out_channels", "replaced", "pair"]
DISAGREEMENT = re.compile("size|shape|elements|channels|features|type")
DTYPES = [
    "F32",
    "I32",
    "U32",
    "F16",
    "BF16",
    "F64",
    "I64",
    "C64",
    "BOOL",
    "F8_E4M3",
    "F4",
    "F6_E2M3",
]


class Sample:
    """The stored files have no checksum, and the plain one is new."""

    def __init__(self, name, path):
        self.model, self.path = ORIGINALS[name](), path
        if name == "plain":
            slimtorch.save(self.model, path)
        source = path if name == "plain" else ROOT / f"tests/data/{name}.safetensors"
        self.content = source.read_bytes()
        self.end = 8 + int.from_bytes(self.content[:8], "little")
        self.index = json.loads(self.content[8 : self.end])

    def parts(self):
        header = json.loads(self.index["__metadata__"]["slimtorch"])
        return header, safetensors.torch.load(self.content)

    def load(self, content):
        self.path.write_bytes(content)
        return slimtorch.load(self.model, self.path).eval()


def as_text(value):
    return json.dumps(value).replace('"DEEP"', "[" * 5000 + "]" * 5000)


def as_file(header, tensors):
    return safetensors.torch.save(tensors, {"slimtorch": as_text(header)})


def places(value):
    """Each table or list in it."""
    if isinstance(value, dict | list):
        yield value
        for inner in value.values() if isinstance(value, dict) else value:
            yield from places(inner)


def damage(value, rng):
    owner = rng.choice([place for place in places(value) if place])
    key, kind = (
        rng.choice(list(owner) if isinstance(owner, dict) else range(len(owner))),
        rng.random(),
    )
    if kind < 0.15:
        del owner[key]
    elif kind < 0.3 and isinstance(owner, dict):
        owner[rng.choice(KEYS)] = copy.deepcopy(rng.choice(NUMBERS + JUNK))
    elif kind < 0.8 and isinstance(old := owner[key], int):
        owner[key] = not old if isinstance(old, bool) else rng.choice([*NUMBERS, old + 1, old - 1])
    else:
        owner[key] = copy.deepcopy(rng.choice(JUNK))


def damaged_bytes(sample, rng):
    content, place = sample.content, rng.randrange(rng.choice([8, sample.end, sample.end]))
    byte = bytes([rng.choice(b'0189[]{}",a-\xff')])
    return rng.choice([content[:place], *[content[:place] + byte + content[place + 1 :]] * 4])


def damaged_index(sample, rng):
    index, kind = copy.deepcopy(sample.index), rng.random()
    entry = index[rng.choice(sorted(index.keys() - {"__metadata__"}))]
    if kind < 0.4:
        entry["dtype"] = rng.choice(DTYPES)
    elif kind < 0.6:
        index["empty"] = entry | {"shape": [0, *rng.sample(NUMBERS, 2)], "data_offsets": [0, 0]}
    else:
        damage(index, rng)
    text = as_text(index).encode()
    return len(text).to_bytes(8, "little") + text + sample.content[sample.end :]


def damaged_header(sample, rng):
    header, tensors = sample.parts()
    damage(header, rng)
    return as_file(header, tensors)


def damaged_values(sample, rng):
    return sample.content[: sample.end] + rng.randbytes(len(sample.content) - sample.end)


def damaged_tensor(sample, rng):
    """The header may agree with it."""
    header, tensors = sample.parts()
    name = rng.choice(sorted(name for name in tensors if tensors[name].ndim))
    x, (path, _, key) = tensors.pop(name), name.rpartition(".")
    dtype = rng.choice([torch.float64, torch.int64, torch.uint8, torch.complex64])
    new = [
        x[:0],
        x[1:],
        x[..., 1:],
        x[None],
        torch.cat([x] * 3),
        x.new_empty(0, 2**40),
        x.to(dtype),
    ]
    if rng.random() < 0.9:
        tensors[name] = rng.choice(new).contiguous()
        entry = header["modules"][path]
        if rng.random() < 0.8:
            entry["shapes"][key] = list(tensors[name].shape)
            entry["original"].setdefault(key, list(x.shape))
    return as_file(header, tensors)


KINDS = [damaged_bytes, damaged_index, damaged_tensor, *[damaged_header] * 4, damaged_values]


@pytest.mark.parametrize("name", ORIGINALS)
def test_random_damage(name, tmp_path):
    sample = Sample(name, tmp_path / "file")
    before, shape = copy.deepcopy(sample.model), sample.load(sample.content)(X).shape
    refusals, failures = [], []
    # ASan reserves terabytes of addresses.
    with contextlib.nullcontext() if SANITIZED else memory_cap(256 << 20):
        for seed in range(96):
            content = KINDS[seed % len(KINDS)](sample, random.Random(seed))
            try:
                loaded = sample.load(content)
            except ValueError as error:
                refusals.append(str(error))
                continue
            try:
                assert loaded(X).shape == shape, seed
            except RuntimeError as error:
                failures.append(str(error))
    assert all(str(sample.path) in text and len(text) < 700 for text in refusals)
    assert 48 < len(refusals) <= 96 - 12
    assert len(failures) <= 6
    assert all(DISAGREEMENT.search(text) for text in failures), failures
    assert describe(sample.model) == describe(before)
    torch.testing.assert_close(stored_tensors(sample.model), stored_tensors(before), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("plain", "0.0 widths out_channels", 3, "does not match its checksum"),
        ("model-1", "head settings", "DEEP", "it is not JSON"),
        ("model-1", "head shapes bias", [-1], "must be a list of sizes, got .-1"),
        ("model-1", "stem.0 shapes weight", [0, 2**40], "cannot have gone from .8, 3, 3, 3"),
        ("model-1", "head widths padding", [2**15] * 2, "head.padding is .32768"),
        ("model-1", "once.0 widths groups", 2, "once.0.weight does not fit the widths"),
        ("model-1", " widths sizes", [1, 2**40], r"sizes is .1, \d+. in the file and .2, 6"),
        ("converted-2", "4 widths start_dim", 2, "4.start_dim is 2 in the file and 1"),
        ("frozen-2", "5 replaced options padding", 2**15, "unknown option padding"),
        ("frozen-2", "5 replaced options in_channels", 2**30, "5 cannot be made as it says"),
        ("frozen-2", "5 widths out_features", 7, "5.out_features is 7 in the file and 8"),
    ],
)
def test_the_cause_is_named(name, place, value, message, tmp_path):
    sample = Sample(name, tmp_path / "file")
    header, tensors = sample.parts()
    *keys, last = place.split(" ")
    functools.reduce(dict.get, keys, header["modules"])[last] = value
    with pytest.raises(ValueError, match=message):
        sample.load(as_file(header, tensors))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (torch.Tensor.long, "is torch.int64 in the file"),
        (lambda x: x.repeat(2, 1), "shape of 4.weight is"),
    ],
)
def test_a_frozen_layer_takes_only_what_its_kernel_does(change, message, tmp_path):
    sample = Sample("frozen-1", tmp_path / "file")
    header, tensors = sample.parts()
    entry, tensors["4.weight"] = header["modules"]["4"], change(tensors["4.weight"])
    entry["original"]["weight"] = entry["shapes"]["weight"]
    entry["shapes"]["weight"] = list(tensors["4.weight"].shape)
    with pytest.raises(ValueError, match=message):
        sample.load(as_file(header, tensors))
