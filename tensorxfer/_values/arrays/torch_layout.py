"""Finds where this build of torch keeps the few fields that the core uses in place.

The core is not built against torch, and its threads cannot call into Python. The offsets differ
between builds, so each is found by searching probe tensors for known values, and must match in
every probe.
"""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Callable
from typing import NamedTuple

import torch

_WORD = 8
_IMPL_SIZE = 256  # at most; a search ends at its first hit


class Layout(NamedTuple):
    """Byte offsets, except where it says otherwise."""

    impl: int  # in a tensor's PyObject: its TensorImpl
    storage: int  # in a TensorImpl: its StorageImpl
    keys: int  # in a TensorImpl: its dispatch keys
    conj_key: int  # the bit of the dispatch keys that marks a conj view
    neg_key: int  # the bit that marks a neg view
    counter: int  # in a TensorImpl: autograd's version counter
    version: int  # in that counter: its 32-bit value
    data: int  # in a StorageImpl: its memory
    size: int  # in a StorageImpl: its size in bytes
    deleter: int  # in a StorageImpl: the function that frees its memory
    context: int  # in a StorageImpl: that function's argument
    plain_deleter: int  # the address of the CPU allocator's deleter
    buffer_deleter: int  # the deleter of a storage over NumPy's, DLPack's or a buffer's memory
    slice_deleter: int  # the deleter of a slice of a storage, as torch.load(mmap=True) makes


def measure() -> Layout | None:
    """None if this torch lacks one of the fields, or of the private calls that show them."""
    try:
        # The caller's modes (a default device, fake tensors, inference) must not affect the probes.
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch._C._DisableFuncTorch(),
            torch.inference_mode(False),
        ):
            return _measure()
    except (LookupError, AttributeError, TypeError, RuntimeError):
        return None


def _measure() -> Layout:
    probes = [torch.empty(n, dtype=torch.complex64, device="cpu") for n in (1237, 7919)]
    storages = [probe.untyped_storage() for probe in probes]
    keys, conj_key, neg_key = _dispatch_keys(*probes)
    counter, version = _version_counter(*probes)
    over_buffer = torch.frombuffer(bytearray(1), dtype=torch.uint8).untyped_storage()
    sliced = storages[0][:1]

    # The pointer is followed by the deleter and the deleter's argument, in the C++ library's order.
    data = _find(64, [(storage._cdata, storage.data_ptr()) for storage in storages])
    argument = _find(2 * _WORD, [(one._cdata + data + _WORD, one.data_ptr()) for one in storages])
    deleter = data + 2 * _WORD - argument
    return Layout(
        impl=_find(torch.Tensor.__basicsize__, [(id(probe), probe._cdata) for probe in probes]),
        storage=_find(64, [(probe._cdata, probe.untyped_storage()._cdata) for probe in probes]),
        keys=keys,
        conj_key=conj_key,
        neg_key=neg_key,
        counter=counter,
        version=version,
        data=data,
        size=_find(80, [(storage._cdata, storage.nbytes()) for storage in storages]),
        deleter=deleter,
        context=data + _WORD + argument,
        plain_deleter=_function_at(storages[0]._cdata + deleter),
        buffer_deleter=_function_at(over_buffer._cdata + deleter),
        slice_deleter=_function_at(sliced._cdata + deleter),
    )


def _version_counter(*probes: torch.Tensor) -> tuple[int, int]:
    # Of all a tensor's fields, only the counter is shared by detach() and not by .data.
    tensor, sharing, apart = probes[0], probes[0].detach(), probes[0].data
    counter = _first(
        range(0, _IMPL_SIZE, _WORD),
        lambda at: (
            _read(tensor._cdata + at) == _read(sharing._cdata + at) != _read(apart._cdata + at)
        ),
    )
    for probe, writes in zip(probes, (11, 13), strict=True):
        for _ in range(writes):
            probe.zero_()
    return counter, _first(
        range(0, 32, 4),
        lambda at: all(
            _read(_read(probe._cdata + counter) + at, 4) == probe._version for probe in probes
        ),
    )


def _dispatch_keys(*probes: torch.Tensor) -> tuple[int, int, int]:
    # The word to which conj() adds one bit and _neg_view() another, the same for every probe.
    views = [(probe[:], probe.conj(), probe._neg_view()) for probe in probes]

    def changes(at: int) -> set[tuple[int, int]]:
        words = [[_read(view._cdata + at) for view in three] for three in views]
        return {(conj - plain, neg - plain) for plain, conj, neg in words}

    def fits(at: int) -> bool:
        (conj, neg), *others = changes(at)
        # Heap addresses can differ by a power of two as well, but not by one this large.
        return (
            not others
            and conj != neg
            and all(n > 2**20 and n.bit_count() == 1 for n in (conj, neg))
        )

    keys = _first(range(0, _IMPL_SIZE, _WORD), fits)
    conj_key, neg_key = changes(keys).pop()
    return keys, conj_key, neg_key


def _function_at(address: int) -> int:
    _read(function := _read(address))
    return function


def _read(address: int, size: int = _WORD) -> int:
    """The kernel copies the bytes through a pipe, so a wrong address raises and cannot crash."""
    reader, writer = os.pipe()
    try:
        if address and os.write(writer, (ctypes.c_char * size).from_address(address)) == size:
            return int.from_bytes(os.read(reader, size), "little")
    except OSError as error:
        if error.errno != errno.EFAULT:
            raise
    finally:
        os.close(reader)
        os.close(writer)
    raise LookupError(f"nothing is mapped at {address:#x}")


def _find(length: int, known: list[tuple[int, int]]) -> int:
    """The offset at which each of these objects, given by its address, holds its value."""
    return _first(
        range(0, length, _WORD), lambda at: all(_read(base + at) == value for base, value in known)
    )


def _first(offsets: range, fits: Callable[[int], bool]) -> int:
    for offset in filter(fits, offsets):
        return offset
    raise LookupError("no offset fits")
