"""Imports the Python package of this bundle or checkout, whichever one is installed."""

import sys
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(_ROOT / "python"), str(_ROOT / "client" / "python")]

import attnd  # noqa: E402

# A bundle has the first folder, and a checkout has the second.
_LIBRARY_FOLDER = _ROOT / "lib" if (_ROOT / "lib").exists() else _ROOT / "build" / "lib"
LIBRARY = _LIBRARY_FOLDER / "libattnd_kernels.so"

__all__ = ["LIBRARY", "attnd"]
