"""Routes that read a peer's memory: the `Backend` interface, and the starting of ours.

Only the names in `__all__` are public, and they are provisional.
"""

from tensorxfer.backends.interface import Backend, Read

__all__ = ["Backend", "Read"]
