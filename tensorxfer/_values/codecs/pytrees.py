"""Codecs for the classes that are registered with torch's or JAX's pytrees.

Neither library has a public way to list those classes, so this reads their registries. It imports
neither: a process that has not imported a library has registered nothing with it.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from tensorxfer._values.codecs.interface import Codec, Container, class_named, name_of
from tensorxfer._values.codecs.registered import functions_needed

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

    def flatten(value: Any) -> Container:
        children, context = (node.flatten_fn if library == "torch" else node.to_iter)(value)
        if context is value:
            raise TypeError(f"is a static {cls.__name__}. {functions_needed(cls)}")
        # Children that have names match those of `into` by name, and can be selected by name.
        children, names = list(children), _names_of_children(library, node, value)
        has_names = len(set(names)) == len(children) and all(type(name) is str for name in names)
        return Container(
            dict(zip(names, children, strict=True)) if has_names else children, context
        )

    def unflatten(contents: Any, context: Any) -> Any:
        children = list(contents.values()) if type(contents) is dict else contents
        if library == "torch":
            return node.unflatten_fn(children, context)
        return node.from_iter(context, tuple(children))

    return Codec(f"{library}:{name_of(cls)}", flatten, unflatten)


def _names_of_children(library: str, node: Any, value: Any) -> list[Any]:
    if library == "torch":
        with_keys = node.flatten_with_keys_fn
    else:
        with_keys = sys.modules["jax"].tree_util.default_registry.flatten_one_level_with_keys
    keys = [key for key, _ in with_keys(value)[0]] if with_keys else []
    return [getattr(key, "key", getattr(key, "name", None)) for key in keys]
