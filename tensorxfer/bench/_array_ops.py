"""Allocates, reads and writes tensors, hiding what differs between libraries and devices."""

import importlib
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorxfer.bench._devices import CPU, ordinal, require_gpu
from tensorxfer.bench._errors import UsageError

Bytes = NDArray[np.uint8]


class ArrayOps:
    """The operations for host tensors. Subclasses override them for GPUs."""

    def __init__(self, module: ModuleType, device: str = CPU) -> None:
        self._module, self.device = module, device

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self._module.empty(shape, dtype=getattr(self._module, dtype))

    def bytes_of(self, tensor: Any) -> Any:
        """A flat view, whose slices `read` and `write` take."""
        return np.asarray(tensor).reshape(-1).view(np.uint8)

    def read(self, piece: Any) -> Bytes:
        return np.asarray(piece)

    def write(self, piece: Any, values: Bytes) -> None:
        """The write is complete on return, so that no timed round waits for it on a stream."""
        piece[:] = values


class _TorchGpu(ArrayOps):
    def __init__(self, torch: ModuleType, device: str) -> None:
        super().__init__(torch, device)
        torch.cuda.set_device(device)

    @staticmethod
    def has_gpu(torch: ModuleType) -> bool:
        return bool(torch.cuda.is_available())

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self._module.empty(shape, dtype=getattr(self._module, dtype), device=self.device)

    def bytes_of(self, tensor: Any) -> Any:
        return tensor.reshape(-1).view(self._module.uint8)

    def read(self, piece: Any) -> Bytes:
        return np.asarray(piece.cpu())

    def write(self, piece: Any, values: Bytes) -> None:
        piece.copy_(self._module.from_numpy(values))  # which waits for the stream


class _CupyGpu(ArrayOps):
    def __init__(self, cupy: ModuleType, device: str) -> None:
        super().__init__(cupy, device)
        cupy.cuda.Device(ordinal(device)).use()

    @staticmethod
    def has_gpu(cupy: ModuleType) -> bool:
        try:
            return bool(cupy.cuda.runtime.getDeviceCount())
        except cupy.cuda.runtime.CUDARuntimeError:
            return False

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self._module.empty(shape, dtype)

    def bytes_of(self, tensor: Any) -> Any:
        return tensor.reshape(-1).view(np.uint8)

    def read(self, piece: Any) -> Bytes:
        return np.asarray(piece.get())

    def write(self, piece: Any, values: Bytes) -> None:
        piece.set(values)
        self._module.cuda.get_current_stream().synchronize()


_ON_GPU: dict[str, type[_TorchGpu | _CupyGpu]] = {"torch": _TorchGpu, "cupy": _CupyGpu}
LIBRARIES = ("numpy", *_ON_GPU)


def array_ops(library: str, device: str = CPU) -> ArrayOps:
    """For a GPU, this also makes it the current device and creates its context."""
    if device == CPU:
        return ArrayOps(_load("numpy" if library == "cupy" else library))
    require_gpu(device)
    module = _load_for_gpu(library)
    try:
        ops = _ON_GPU[library](module, device)
        ops.empty((1,), "uint8")
    except (RuntimeError, MemoryError) as error:
        raise UsageError(f"{library} cannot use {device}: {error}") from None
    return ops


def gpu_library(gpu_is_here: bool = True) -> str:
    """The first library that can use a GPU here or, for a remote GPU, the first installed."""
    for library in _ON_GPU:
        try:
            (_load_for_gpu if gpu_is_here else _load)(library)
        except UsageError:
            continue
        return library
    raise UsageError(
        "neither torch nor CuPy is installed in a build that can use the GPU. Install one for the "
        "driver's version of CUDA."
    )


def _load_for_gpu(library: str) -> ModuleType:
    if library not in _ON_GPU:
        raise UsageError(f"{library} has no GPU tensors. Give --library torch or cupy.")
    if not _ON_GPU[library].has_gpu(module := _load(library)):
        raise UsageError(
            f"this build of {library} cannot use the GPU. Install one for the driver's version "
            "of CUDA."
        )
    return module


def _load(library: str) -> ModuleType:
    if library not in LIBRARIES:
        raise UsageError(f"{library} is not one of {', '.join(LIBRARIES)}.")
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise UsageError(f"--library {library} needs {library} installed: {error}.") from None
