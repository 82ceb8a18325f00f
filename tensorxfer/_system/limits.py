"""Reports a lack of descriptors or memory in Python code with the same remedies as the core."""

from __future__ import annotations

import errno
import importlib
from types import ModuleType

from tensorxfer.errors import LimitExceeded

_REMEDIES = {
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
    errno.ENFILE: "Raise the limit on open files (ulimit -n).",
    errno.ENOMEM: "Free memory, or raise its limit (ulimit -v).",
}


def reason(error: BaseException) -> str:
    """The error's text, with the remedy if it is one of the system's limits."""
    text, remedy = str(error) or repr(error), _remedy(error)
    return f"{text}. {remedy}" if remedy else text


def import_module(name: str) -> ModuleType:
    """Imports a module in the middle of a transfer, and raises LimitExceeded at a limit."""
    try:
        return importlib.import_module(name)
    except (OSError, MemoryError) as error:
        if not _remedy(error):
            raise
        raise LimitExceeded(f"Could not import {name}: {reason(error)}") from None


def _remedy(error: BaseException) -> str | None:
    code = errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", 0)
    return _REMEDIES.get(code)
