"""Defines the `Backend` interface for routes that read a peer's memory, and starts backends.

Only the names in `__all__` are public, and they are provisional.
"""

from tensorxfer.backends.interface import Backend, Read

__all__ = ["Backend", "Read"]
