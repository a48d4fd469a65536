"""The scores of a search so far, in a file that outlives an interruption."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimtorch.graph.copying import stored_tensors
from slimtorch.serialization import atomic

VERSION = 1


def fingerprint(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in stored_tensors(model).items():
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Journal:
    """`search` holds all that decides a score. Scores of another search are refused."""

    def __init__(self, path: object, search: dict[str, Any]) -> None:
        self._file = None if path is None else atomic.writable_path("journal", path)
        self._search = search
        self.scores: dict[tuple[int, int], float] = {}  # by split and fold
        if self._file is not None and self._file.exists() and self._file.stat().st_size:
            self._read(self._file)
        self._write()

    def _read(self, file: Path) -> None:
        try:
            stored = json.loads(file.read_bytes())
            if (version := stored["version"]) <= VERSION:
                search = dict(stored["search"])
                self.scores = {(int(s), int(f)): float(value) for s, f, value in stored["scores"]}
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            raise ValueError(
                f"journal must be a file that select_split wrote, got {file} ({error!r:.80})"
            ) from None
        if version > VERSION:
            raise ValueError(
                f"journal {file} has version {version}, and this slimtorch reads up to {VERSION}. "
                "Upgrade slimtorch"
            )
        for name, value in self._search.items():
            if search.get(name) != value:
                raise ValueError(
                    f"journal {file} is of a search with {name} {search.get(name)!r}, got {value!r}"
                )

    def _write(self) -> None:
        if self._file is not None:
            scores = [[*key, value] for key, value in self.scores.items()]
            content = {"version": VERSION, "search": self._search, "scores": scores}
            with atomic.replacing(self._file) as draft:
                draft.write_text(json.dumps(content))

    def add(self, split: int, fold: int, score: float) -> None:
        self.scores[split, fold] = score
        self._write()
