"""Files that appear whole or not at all."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def file_path(name: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a str or a Path, got {type(path).__name__}")
    if (file := Path(path)).is_dir():
        raise IsADirectoryError(f"{name} must be a file, got the folder {file}")
    return file


def writable_path(name: str, path: object) -> Path:
    file = file_path(name, path).resolve()
    if not file.parent.is_dir():
        raise FileNotFoundError(f"{name} must be in a folder that exists, got {path}")
    return file


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """A draft to write. It then takes the file's place, in a way that outlasts a loss of power."""
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".slimtorch-") as folder:
        (draft := Path(folder, "draft")).touch()
        mode = (file if file.exists() else draft).stat().st_mode
        yield draft
        _sync(draft)
        draft.chmod(mode)
        draft.replace(file)
    try:
        _sync(file.parent)
    except OSError as error:  # not every folder can be read, or synced
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise
