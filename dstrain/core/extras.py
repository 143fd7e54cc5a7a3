"""Imports the optional libraries, and says how to install one that is missing."""

import importlib
from typing import Any

from dstrain.core.errors import UserError, first_line


def bitsandbytes(needed_by: str = "a quantised model") -> Any:
    """Return `bitsandbytes.functional`."""
    try:
        return importlib.import_module("bitsandbytes.functional")
    except Exception as error:  # A build for another CUDA version can fail in any way.
        is_absent = isinstance(error, ImportError) and "bitsandbytes" in (error.name or "")
        problem = "is not installed" if is_absent else f"fails to import: {first_line(error)}"
        raise UserError(
            f"{needed_by} needs bitsandbytes, which {problem}\n"
            "Install it with `pip install -U bitsandbytes`, or as dstrain's bitsandbytes extra."
        ) from None
