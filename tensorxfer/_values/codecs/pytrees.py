"""Codecs for the classes that are registered with torch's or JAX's pytrees.

Neither library has a public way to list those classes, so this reads their registries. It imports
neither: a process that has not imported a library has registered nothing with it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from tensorxfer._values.codecs.interface import Codec, Container, class_named, name_of

_REGISTRIES = {
    "torch": ("torch.utils._pytree", "SUPPORTED_NODES"),
    "jax": ("jax._src.tree_util", "_registry"),
}


def registry(library: str) -> Mapping[type, Any]:
    module, name = _REGISTRIES[library]
    return getattr(sys.modules.get(module), name, {})


def codec_for(value: Any) -> Codec | None:
    cls = type(value)
    return next((_codec(library, cls) for library in _REGISTRIES if cls in registry(library)), None)


def codec_named(name: str) -> Codec:
    library, _, name = name.partition(":")
    if cls := class_named(name, [cls for cls in list(registry(library)) if isinstance(cls, type)]):
        return _codec(library, cls)
    raise TypeError(
        f"it holds a {name}; import the code that adds it to {library}'s pytrees here too"
    )


def _codec(library: str, cls: type) -> Codec:
    node = registry(library)[cls]
    to_children: Callable[[Any], Any] = node.flatten_fn if library == "torch" else node.to_iter

    def flatten(value: Any) -> Container:
        children, context = to_children(value)
        return Container(list(children), context)

    def unflatten(children: list[Any], context: Any) -> Any:
        if library == "torch":
            return node.unflatten_fn(children, context)
        return node.from_iter(context, tuple(children))

    return Codec(f"{library}:{name_of(cls)}", flatten, unflatten)
