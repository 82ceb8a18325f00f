"""Turns a state dict of tensors, `Shard`s and `DTensor`s into a layout and its plain tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorxfer.weights._boxes import Box, Shape, Split, shard_boxes
from tensorxfer.weights._buffer import Place
from tensorxfer.weights._layout import Block, Layout
from tensorxfer.weights._libraries import NUMPY, Library, class_named, library_of

FLOATING = ("float", "bfloat")
"""How the names of floating dtypes start."""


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
        if problem := _misfit(tuple(tensor.shape), shape, offset):
            raise ValueError(f"A tensor {problem}")
        vars(self).update(tensor=tensor, shape=shape, offset=offset)

    def __repr__(self) -> str:
        return f"<Shard of shape {tuple(self.tensor.shape)} at {self.offset} in {self.shape}>"


def _integers(name: str, given: Any) -> Shape:
    try:
        return tuple(map(operator.index, given if np.iterable(given) else [given]))
    except TypeError:
        raise TypeError(f"{name} is {given!r:.200}; it must have an int for each axis.") from None


def _misfit(extents: Shape, shape: Shape, offset: Shape) -> str | None:
    if len(extents) == len(shape) == len(offset) and all(
        0 <= start <= whole - extent
        for start, extent, whole in zip(offset, extents, shape, strict=True)
    ):
        return None
    return f"of shape {extents} does not fit at offset {offset} in a whole of {shape}."


class Casts(NamedTuple):
    """The dtypes in which floating tensors are published."""

    by_name: Mapping[str, str] = {}
    default: str | None = None


class _Kind(NamedTuple):
    """What many blocks of a model have in common, and so is checked and worked out only once."""

    place: Place
    form: Hashable
    dtype: str
    itemsize: int
    reach: int
    """How many bytes of its storage a tensor of this form needs."""
    shape: Shape
    start: Shape
    extents: Shape


class State:
    """A state dict as it is now. `tensors` and `places` have an entry for each slot of `layout`.

    It is made anew for each version, of perhaps 100,000 tensors. So it keeps plain lists, with no
    new object for each tensor, which would set off the garbage collector.
    """

    def __init__(self, state: Mapping[str, Any], casts: Casts | None = None) -> None:
        """Without `casts`, the tensors are to be written."""
        self.tensors: list[Any] = []
        self._is_written = casts is None
        self._casts, self._default_cast = casts or Casts()
        # For each block:
        self._names: list[str] = []
        self._kinds: list[_Kind] = []
        self._slots: list[int] = []
        self._addresses: list[int] = []

        self._known_kinds: dict[Hashable, _Kind] = {}
        self._known_specs: dict[Hashable, tuple[Shape, Shape, list[tuple[Box, Box]]]] = {}
        self._first_at: dict[int, int] = {}  # the first block at each address
        self._slots_at: dict[Hashable, int] = {}  # for addresses that several blocks have
        argument = "into" if self._is_written else "state"
        for name, value in items_of(state, argument):
            try:
                if not isinstance(name, str):
                    raise TypeError("has a name that is no str.")
                if library := library_of(value):
                    self._add_block(name, library, value)
                else:
                    self._add_other(name, value)
            except (TypeError, ValueError) as error:
                key = f'"{name}"' if isinstance(name, str) else repr(name)
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"{argument}[{key}] {error}") from None

    @functools.cached_property
    def layout(self) -> Layout:
        return [
            Block(name, kind.dtype, kind.itemsize, kind.shape, kind.start, kind.extents, slot)
            for name, kind, slot in zip(self._names, self._kinds, self._slots, strict=True)
        ]

    @functools.cached_property
    def places(self) -> list[Place]:
        return list(
            dict(zip(self._slots, (kind.place for kind in self._kinds), strict=True)).values()
        )

    @property
    def outline(self) -> object:
        """If two states have equal outlines, they have equal layouts and places."""
        return self._names, self._kinds, self._slots

    def has_memory_of(self, other: State) -> bool:
        return self._addresses == other._addresses and self.outline == other.outline

    def _add_other(self, name: str, value: Any) -> None:
        if isinstance(value, Shard):
            self._add_shard(name, value.tensor, value.shape, value.offset)
        elif isinstance(value, class_named("torch.distributed.tensor", "DTensor")):
            self._add_dtensor(name, value)
        elif isinstance(value, list | tuple) and {type(one) for one in value} == {Shard}:
            for shard in value:
                self._add_other(name, shard)
        else:
            self._add_block(name, NUMPY, self._converted(value))

    def _add_shard(self, name: str, tensor: Any, shape: Shape, start: Shape) -> None:
        if not (library := library_of(tensor)):
            library, tensor = NUMPY, self._converted(tensor)
        self._add_block(name, library, tensor, (shape, start))

    def _converted(self, value: Any) -> Any:
        if not isinstance(value, (np.generic, class_named("jax", "Array"))):
            raise TypeError(
                f"has a {type(value).__name__}, and not a plain tensor, a Shard or a DTensor."
            )
        if self._is_written:
            raise ValueError(f"is a {type(value).__name__}, which cannot be written to.")
        return np.asarray(value)

    def _add_block(
        self, name: str, library: Library, tensor: Any, whole: tuple[Shape, Shape] | None = None
    ) -> None:
        """`whole` has the shape of the whole and the tensor's offset, unless it is the whole."""
        form, address, room = library.inspect(tensor)
        cast = self._casts.get(name, self._default_cast)
        if not (kind := self._known_kinds.get(key := (form, whole, cast))):
            kind = self._known_kinds[key] = self._kind_of(library, tensor, *key)
        if (room < kind.reach or not address) and kind.reach:
            raise ValueError("has no memory: it is on the meta device, or its storage has shrunk.")
        slot = next_slot = len(self.tensors)
        block = len(self._names)
        if (first := self._first_at.setdefault(address, block)) != block:
            other = self._kinds[first]
            self._slots_at.setdefault((address, other.form, other.dtype), self._slots[first])
            slot = self._slots_at.setdefault((address, form, kind.dtype), next_slot)
        if slot == next_slot:
            self.tensors.append(tensor)
        self._names.append(name)
        self._kinds.append(kind)
        self._slots.append(slot)
        self._addresses.append(address)

    def _kind_of(
        self,
        library: Library,
        tensor: Any,
        form: Hashable,
        whole: tuple[Shape, Shape] | None,
        cast: str | None,
    ) -> _Kind:
        dtype, device, reach = library.describe(tensor, self._is_written)
        dtype = cast if cast and dtype.startswith(FLOATING) else dtype
        extents = tuple(tensor.shape)
        shape, start = whole or (extents, (0,) * len(extents))
        if problem := _misfit(extents, shape, start):
            raise ValueError(f"has been resized: a tensor {problem}")
        itemsize = library.dtype(dtype).itemsize
        return _Kind(Place(library, device), form, dtype, itemsize, reach, shape, start, extents)

    def _add_dtensor(self, name: str, value: Any) -> None:
        # DTensor's public calls for these two attributes take ten times as long.
        spec, local = value._spec, value._local_tensor
        if not (
            known := self._known_specs.get(key := (id(spec.mesh), spec.placements, spec.shape))
        ):
            if value.device_mesh.get_coordinate() is None:  # this process is not in the mesh
                return
            shape = tuple(value.shape)
            known = self._known_specs[key] = shape, *shard_boxes(shape, _splits(value))
        shape, local_shape, boxes = known
        if not library_of(local) and hasattr(local, "wait"):  # a collective may still be running
            local = local.wait()
        if 0 in local_shape and not local.numel():  # an empty shard may have any shape
            local, boxes = local.reshape(boxes[0][1].extents), boxes[:1]
        elif local.shape != local_shape:
            raise ValueError(
                f"has a local tensor of shape {tuple(local.shape)}, but its placements give this "
                f"rank {local_shape}. Say where that tensor lies with a Shard."
            )
        for whole, part in boxes:
            tensor = local.detach()[part.slices] if len(boxes) > 1 else local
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


def items_of(state: Mapping[str, Any], argument: str) -> Iterable[tuple[str, Any]]:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"{argument} maps names to tensors, as a model's .state_dict() does. It cannot be a "
            f"{type(state).__name__}."
        )
    return state.items()
