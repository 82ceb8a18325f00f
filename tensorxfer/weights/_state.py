"""Turns a state dict of tensors, `Shard`s and `DTensor`s into a layout and its plain tensors."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorxfer.weights._boxes import Box, Shape, Split, shard_boxes
from tensorxfer.weights._buffer import Place
from tensorxfer.weights._layout import Block, Layout
from tensorxfer.weights._libraries import NUMPY, Library, class_named, library_of


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Shard:
    """Says that `tensor` is the block at `offset` of a whole of that `shape`."""

    tensor: Any
    shape: tuple[int, ...]
    offset: tuple[int, ...]

    def __init__(self, tensor: Any, shape: Iterable[int], offset: Iterable[int]) -> None:
        if not hasattr(tensor, "shape") or isinstance(tensor, Shard):
            raise TypeError(f"A Shard takes a tensor, not a {type(tensor).__name__}.")
        shape, offset = _integers("shape", shape), _integers("offset", offset)
        _check_fits(tuple(tensor.shape), shape, offset)
        vars(self).update(tensor=tensor, shape=shape, offset=offset)

    def __repr__(self) -> str:
        return f"<Shard of shape {tuple(self.tensor.shape)} at {self.offset} in {self.shape}>"


def _integers(name: str, given: Any) -> Shape:
    try:
        return tuple(map(operator.index, given if np.iterable(given) else [given]))
    except TypeError:
        raise TypeError(f"{name} is {given!r:.200}; it must have an int for each axis.") from None


def _check_fits(extents: Shape, shape: Shape, offset: Shape) -> None:
    if not len(extents) == len(shape) == len(offset) or not all(
        0 <= start <= whole - extent
        for start, extent, whole in zip(offset, extents, shape, strict=True)
    ):
        raise ValueError(
            f"A tensor of shape {extents} does not fit at offset {offset} in a whole of {shape}."
        )


Cast = Callable[[str, str], str]
"""Takes a tensor's name and dtype, and returns the dtype that it is published in."""


class State:
    """A state dict as it is now. `tensors` and `places` have an entry for each slot of `layout`."""

    def __init__(self, state: Mapping[str, Any], cast: Cast | None = None) -> None:
        """Without `cast`, the tensors are to be written."""
        self.layout: Layout = []
        self.tensors: list[Any] = []
        self.places: list[Place] = []
        self._cast = cast
        self._slots: dict[Hashable, int] = {}
        self._boxes: dict[Hashable, tuple[Shape, list[tuple[Box, Box]]]] = {}
        argument = "state" if cast else "into"
        for name, value in items_of(state, argument):
            try:
                if not isinstance(name, str):
                    raise TypeError("has a name that is no str.")
                self._add(name, value)
            except (TypeError, ValueError) as error:
                key = f'"{name}"' if isinstance(name, str) else repr(name)
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"{argument}[{key}] {error}") from None
        self._slots.clear()

    def _add(self, name: str, value: Any) -> None:
        if library := library_of(value):
            shape = tuple(value.shape)
            self._add_block(name, library, value, shape, (0,) * len(shape), shape)
        elif isinstance(value, Shard):
            self._add_shard(name, value.tensor, value.shape, value.offset)
        elif isinstance(value, class_named("torch.distributed.tensor", "DTensor")):
            self._add_dtensor(name, value)
        elif isinstance(value, list | tuple) and {type(one) for one in value} == {Shard}:
            for shard in value:
                self._add(name, shard)
        else:
            self._add(name, self._converted(value))

    def _add_shard(self, name: str, tensor: Any, shape: Shape, start: Shape) -> None:
        if not (library := library_of(tensor)):
            library, tensor = NUMPY, self._converted(tensor)
        self._add_block(name, library, tensor, shape, start, tuple(tensor.shape))

    def _converted(self, value: Any) -> Any:
        if not isinstance(value, (np.generic, class_named("jax", "Array"))):
            raise TypeError(
                f"has a {type(value).__name__}, and not a plain tensor, a Shard or a DTensor."
            )
        if not self._cast:
            raise ValueError(f"is a {type(value).__name__}, which cannot be written to.")
        return np.asarray(value)

    def _add_block(
        self, name: str, library: Library, tensor: Any, shape: Shape, start: Shape, extents: Shape
    ) -> None:
        dtype, itemsize, device, memory = library.describe(tensor, not self._cast)
        if self._cast and (cast := self._cast(name, dtype)) != dtype:
            dtype, itemsize = cast, library.dtype(cast).itemsize
        slot = self._slots.setdefault((memory, extents, dtype), len(self.tensors))
        if slot == len(self.tensors):
            self.tensors.append(tensor)
            self.places.append(Place(library, device))
        self.layout.append(Block(name, dtype, itemsize, shape, start, extents, slot))

    def _add_dtensor(self, name: str, value: Any) -> None:
        mesh, shape = value.device_mesh, tuple(value.shape)
        if mesh.get_coordinate() is None:  # this process is not in the mesh
            return
        key = id(mesh), shape, value.placements
        if key not in self._boxes:
            self._boxes[key] = shard_boxes(shape, _splits(value))
        local_shape, boxes = self._boxes[key]
        local = _local_tensor(value)
        # An empty shard may have any shape.
        if tuple(local.shape) != local_shape and (local.numel() or 0 not in local_shape):
            raise ValueError(
                f"has a local tensor of shape {tuple(local.shape)}, but its placements give this "
                f"rank {local_shape}. Say where that tensor lies with a Shard."
            )
        for whole, part in boxes:
            tensor = local.reshape(part.extents) if 0 in local_shape else local
            if len(boxes) > 1 and 0 not in local_shape:
                tensor = local.detach()[part.slices]
            self._add_shard(name, tensor, shape, whole.start)


def _splits(dtensor: Any) -> Iterator[Split]:
    mesh = dtensor.device_mesh
    for placement, rank, ranks in zip(
        dtensor.placements, mesh.get_coordinate(), mesh.shape, strict=True
    ):
        groups = getattr(placement, "split_factor", None)
        if groups or placement.is_shard():
            yield Split(placement.dim % dtensor.ndim, rank, ranks, groups or 1)
        elif not placement.is_replicate():
            raise ValueError(
                f"has the placement {placement!r}, so no rank has its values. Redistribute it to "
                "Shard or Replicate first."
            )


def _local_tensor(dtensor: Any) -> Any:
    with sys.modules["torch"].no_grad():
        local = dtensor.to_local()
    return local.wait() if hasattr(local, "wait") else local  # a collective may still be running


def items_of(state: Mapping[str, Any], argument: str) -> Iterable[tuple[str, Any]]:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"{argument} maps names to tensors, as a model's .state_dict() does. It cannot be a "
            f"{type(state).__name__}."
        )
    return state.items()


def address_of(value: Any) -> object:
    """Where a value of `into` has its memory. torch can give a tensor other memory, or free it."""
    if library := library_of(value):
        return None if library is NUMPY else library.address(value)
    if isinstance(value, list | tuple):
        return [address_of(shard) for shard in value]
    return address_of(value.tensor if isinstance(value, Shard) else _local_tensor(value))
