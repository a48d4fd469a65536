"""Where the sources and the CUDA toolkit are."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CSRC = ROOT / "csrc"
BUILD = runpy.run_path(str(ROOT / "setup.py"))
TOOLKIT = BUILD["find_toolkit"]()

needs_toolkit = pytest.mark.skipif(TOOLKIT is None, reason="no CUDA toolkit")
