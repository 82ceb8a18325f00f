"""What a codec is, and what each family of codecs provides."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

_MAIN = "__main__.", "__mp_main__."


class Codec(NamedTuple):
    name: str
    flatten: Callable[[Any], Any]
    """Returns a value, or a `Container`. Its errors read on from a path: "is a ...". """
    unflatten: Callable[..., Any]
    """Takes that value, or that container's contents and attributes. They come from a peer, so it
    validates whatever the type's own constructor would trust."""
    fill: Callable[[Any, Any, set[int]], Any] | None = None
    """Takes a container of `into`, whose tensors have been written, and the value that was rebuilt
    around those tensors. It gives the container the rest of that value, and returns the result.
    The third argument has the addresses of what other containers of that `into` were given."""


class Container(NamedTuple):
    """A flattened value with more to it than what `into`, `select` and `describe` should see."""

    contents: Any
    attributes: Any = None
    """Always comes from the message. A tensor in it arrives in new memory."""
    signature: str | None = None
    """Says what the value is, such as "a jagged tensor". In `into` it fits only the same."""


class Family(Protocol):
    """A module of codecs."""

    def codec_for(self, value: Any) -> Codec | None: ...
    def codec_named(self, name: str) -> Codec | None: ...


def keep_target(target: Any, _received: Any, _written: set[int]) -> Any:
    """The `fill` of a container that is no more than its tensors."""
    return target


def by_name(*codecs: Codec) -> dict[str, Codec]:
    return {codec.name: codec for codec in codecs}


def name_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def class_named(name: str, classes: Iterable[type]) -> type | None:
    """Finds a peer's class among some of ours. The newest wins, as after a reload."""
    short = name.rpartition(".")[2]
    alike = [cls for cls in classes if cls.__qualname__.rpartition(".")[2] == short]
    same = [cls for cls in alike if name_of(cls) == name]
    # One file is `__main__` in one process, and `__mp_main__` or an imported module in another.
    if not same and len(alike) == 1 and not alike[0].__module__.startswith(("torch.", "jax.")):
        same = [cls for cls in alike if name.startswith(_MAIN) or name_of(cls).startswith(_MAIN)]
    return same[-1] if same else None
