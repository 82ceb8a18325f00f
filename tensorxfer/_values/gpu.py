"""Records a caller's current GPU devices and streams, and allocates received tensors on them.

The current device and stream belong to the calling thread, but another thread may do the work. So
each call records the streams on which work may be queued for its tensors, and a receive also
records where new tensors go.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from tensorxfer import _core
from tensorxfer._values import arrays
from tensorxfer.errors import BackendUnavailable, LimitExceeded, TransferError

_AS_SENT, _ON_HOST, _ON_GPU = range(3)  # as OutputLocation, in csrc/protocol/binding.h

OutputSpec = tuple[int, str, list[int], int]  # a library, a dtype, a shape and a size
OnDevice = tuple[int, int]  # an address or a stream's handle, and its device


class OutputDevice(NamedTuple):
    location: int = _AS_SENT
    device: int = 0
    current: Mapping[int, tuple[int, Any]] = {}
    """The device and the stream of each library that has initialised CUDA. Others use `device`."""


def output_device(device: object) -> OutputDevice | None:
    """Parses a `device` argument. The fast path returns None: no device, and CUDA not started."""
    if device is None and not _core.cuda_started():
        return None
    location, ordinal = (_AS_SENT, None) if device is None else _parse(device)
    if location == _ON_HOST:
        return OutputDevice(location)
    current = _current_devices_and_streams(ordinal)
    if ordinal is None:
        ordinal = next(iter(current.values()), (0,))[0]
    return OutputDevice(location, ordinal, current)


def current_streams(used: Iterable[tuple[int, int]]) -> list[OnDevice]:
    """The current stream for each (library, device) pair, if that library has streams."""
    streams = ((arrays.adapter(library).current_stream(device), device) for library, device in used)
    return [(stream, device) for stream, device in streams if stream is not None]


def started_streams() -> list[OnDevice]:
    """The current stream of each library that has initialised CUDA, on each GPU in use."""
    libraries = _current_devices_and_streams(None)
    return current_streams(product(libraries, in_use())) if libraries else []


def can_make_here(specs: Sequence[OutputSpec], to: OutputDevice | None) -> bool:
    """Whether `make` would leave this thread's current device and streams as they are."""
    if to is None:
        return False
    current = _current_devices_and_streams(None)
    return all(
        library in current and current[library] == to.current.get(library)
        for library in {spec[0] for spec in specs}
    )


def make(
    specs: Sequence[OutputSpec], to: OutputDevice | None
) -> tuple[list[object], list[OnDevice], list[OnDevice]] | None:
    """Returns new tensors, their addresses, and the streams to wait for before writing them.

    The tensors are allocated on the receiver's stream, like any that the receiver allocates itself.
    So their memory may have just been freed, with work on it still queued on that stream. While the
    stream is capturing a graph, the graph would own them, so this returns None and the core asks
    again.
    """
    to = to or OutputDevice()
    tensors: list[object] = [None] * len(specs)
    addresses, streams = [(0, 0)] * len(specs), []
    try:
        if not _core.cuda_started():
            _core.gpus()  # for its error, which is clearer than a library's
        _core.relax_capture_mode()
        for library in {spec[0] for spec in specs}:
            device, stream = to.current.get(library, (to.device, None))
            empty, handle = arrays.adapter(library).allocator(device, stream)
            if handle is not None and _core.is_capturing(device, handle):
                return None
            filled = False
            for index, (its_library, dtype, shape, size) in enumerate(specs):
                if its_library == library:
                    tensor, address = empty(dtype, shape)
                    if tensor.nbytes != size:
                        raise ValueError(f"{dtype} has another size here")
                    tensors[index], addresses[index] = tensor, (address, device)
                    filled |= size > 0
            if filled and handle is not None:
                streams.append((handle, device))
    except Exception as error:
        raise _cannot_make(error, sum(spec[3] for spec in specs)) from None
    return tensors, addresses, streams


def in_use() -> dict[int, str]:
    """The UUID of each GPU that this process has a context on. It starts no CUDA."""
    gpus = _core.gpus() if _core.cuda_started() else []
    return {ordinal: gpu.uuid for ordinal, gpu in enumerate(gpus) if gpu.in_use}


def _current_devices_and_streams(device: int | None) -> dict[int, tuple[int, Any]]:
    return {
        library: pair
        for library in arrays.imported_gpu_libraries()
        if (pair := arrays.adapter(library).current(device))
    }


def _parse(device: Any) -> tuple[int, int | None]:
    if hasattr(device, "platform"):  # JAX's
        kind, index = device.platform, getattr(device, "local_hardware_id", None)
    elif type(device).__module__.startswith("cupy"):
        kind, index = "cuda", device.id
    else:
        kind, _, index = str(device).partition(":")
    index = "" if index is None else str(index)
    if kind == "cpu":
        return _ON_HOST, None
    if kind not in ("cuda", "gpu") or not (index.isdecimal() or not index):
        raise ValueError(f'device is {device!r}; it can be "cpu", "cuda", or the like of "cuda:1".')
    try:
        count = len(_core.gpus())
    except BackendUnavailable as error:
        raise BackendUnavailable(f'device="{device}": {error}. Use "cpu".') from None
    if index and int(index) >= count:
        raise ValueError(f'device is "{device}", but the last GPU here is "cuda:{count - 1}".')
    return _ON_GPU, int(index) if index else None


def _cannot_make(error: Exception, size: int) -> TransferError:
    kind: type[TransferError] = TransferError
    if isinstance(error, BackendUnavailable | ImportError):
        kind = BackendUnavailable
    elif isinstance(error, MemoryError) or "out of memory" in str(error).lower():
        kind = LimitExceeded
    return kind(
        f"Could not make {size:,} bytes of tensors on the GPU: {str(error).rstrip('.')}. "
        'Nothing is lost: receive again, with device="cpu" or `into`.'
    )
