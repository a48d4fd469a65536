"""Files that appear whole or not at all."""

import errno
import os
import shutil
import tempfile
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


def _sync_folder(folder: Path) -> None:
    """So that a rename outlasts a loss of power, where the folder allows it."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


def write(file: Path, content: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".slimtorch-") as folder:
        with open(draft := Path(folder, "draft"), "wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        if file.exists():
            shutil.copymode(file, draft)
        draft.replace(file)
    _sync_folder(file.parent)
