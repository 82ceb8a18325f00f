"""Importing this gives a CPU build of torch a "cuda" device, in the stand-in driver's memory.

The tensors are real: their dispatch keys, storages and version counters are torch's own. Only the
kernels and the functions of `torch.cuda` are not.
"""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from tests.support.cuda.arrays import elements, runtime
from tests.support.cuda.arrays.pool import Pool

aten = torch.ops.aten
_CPU, _CUDA = 0, 1  # c10::DeviceType
_DLPACK_CUDA = 2

_expandable = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
_pool = Pool(torch.OutOfMemoryError, legacy_handles=not _expandable)
_kernels = torch.library.Library("aten", "IMPL", "CUDA")
_fallbacks = torch.library.Library("_", "IMPL", "CUDA")
_initialized = False


# torch.cuda


def _replaces(function):
    setattr(torch.cuda, function.__name__, function)
    return function


@_replaces
def _lazy_init():
    global _initialized
    if not is_available():
        raise RuntimeError("No CUDA GPUs are available")
    _initialized = True


@_replaces
def is_initialized():
    return _initialized


@_replaces
def is_available():
    return device_count() > 0


@_replaces
def device_count():
    return runtime.device_count()


@_replaces
def current_device():
    _lazy_init()
    return runtime.get_device()


@_replaces
def set_device(device):
    runtime.set_device(_index(device))


@_replaces
class Stream:
    def __init__(self, device=None, *, handle=None):
        self.device_index = _index(device)
        self.device = torch.device("cuda", self.device_index)
        if handle is None:  # torch's streams are non-blocking, and are never destroyed
            handle = runtime.create_stream(self.device_index, non_blocking=True)
        self.cuda_stream = handle

    def synchronize(self):
        runtime.synchronize(self.device_index, self.cuda_stream)

    def query(self):
        return runtime.is_idle(self.device_index, self.cuda_stream)

    def record_event(self):
        return runtime.Event(self.device_index, self.cuda_stream)

    def __eq__(self, other):
        return isinstance(other, Stream) and vars(self) == vars(other)

    def __hash__(self):
        return hash((self.device_index, self.cuda_stream))


@_replaces
def default_stream(device=None):
    return Stream(device, handle=0)


@_replaces
def current_stream(device=None):
    return runtime.current_streams("torch").get(_index(device)) or default_stream(device)


@_replaces
def set_stream(stream):
    if stream.device_index != current_device():
        set_device(stream.device)
    runtime.current_streams("torch")[stream.device_index] = stream


@_replaces
@contextlib.contextmanager
def stream(stream):
    streams, previous = runtime.current_streams("torch"), current_stream(stream.device)
    with runtime.on(stream.device_index):
        streams[stream.device_index] = stream
        try:
            yield
        finally:
            streams[stream.device_index] = previous


@_replaces
def synchronize(device=None):
    with runtime.on(_index(device)):
        runtime.call("cuCtxSynchronize")


@_replaces
def empty_cache():
    _pool.free_all_blocks()


@_replaces
def memory_allocated(device=None):
    """On all devices together."""
    return _pool.used_bytes()


@_replaces
def memory_reserved(device=None):
    """On all devices together."""
    return _pool.total_bytes()


def _index(device):
    _lazy_init()
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and not 0 <= index < device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    return current_device() if index is None else index


def _queue(device):
    stream = current_stream(device)
    return stream.device_index, stream.cuda_stream


# Kernels


def _empty_strided(size, stride, *, dtype=None, device=None, **_):
    dtype = dtype or torch.get_default_dtype()
    nbytes = (
        torch.empty_strided(size, stride, dtype=dtype, device="meta").untyped_storage().nbytes()
    )
    block = _pool.allocate(*_queue(device), nbytes)
    # DLPack is the only way for a CPU build of torch to wrap memory of another device.
    capsule = elements.address_view(block.address, [nbytes], None, "uint8", block).__dlpack__()
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    header = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_void_p.from_address(header).value = block.address
    (ctypes.c_int32 * 2).from_address(header + 8)[:] = _DLPACK_CUDA, block.device
    with torch._C._AutoDispatchBelowADInplaceOrView():  # or the result would count as a view
        return torch.from_dlpack(capsule).view(dtype).as_strided(size, stride)


def _empty(size, *, memory_format=None, **options):
    stride = torch.empty(size, device="meta", memory_format=memory_format).stride()
    return _empty_strided(size, stride, **options)


def _address_view(tensor):
    size = tensor.itemsize
    strides = [stride * size for stride in tensor.stride()]
    return elements.address_view(tensor.data_ptr(), tensor.shape, strides, f"V{size}")


def _interpretation(tensor):
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _empty_on_host(tensor):
    """Returns a host tensor with the same shape, dtype, and conjugate and negative bits."""
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    torch._C._set_conj(result, tensor.is_conj())
    torch._C._set_neg(result, tensor.is_neg())
    return result


def _copy(target, source, non_blocking=False):
    """As in torch, a copy within a GPU is only queued, and so is an upload that is `non_blocking`.

    Any other copy to or from the host waits for the current stream.
    """
    if source.device == target.device and _interpretation(source) == _interpretation(target):
        elements.copy(_address_view(target), _address_view(source), *_queue(target.device))
        return target
    dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in (target, source)]
    has_kernel = set(dtypes) <= set(elements.CASTS) and target.is_neg() == source.is_neg()
    if source.device == target.device and has_kernel:
        elements.cast(_address_view(target), _address_view(source), dtypes, *_queue(target.device))
        return target
    if source.is_cuda:
        values = elements.read(_address_view(source), *_queue(source.device))
        source = _empty_on_host(source)
        _address_view(source)[...] = values
    if not target.is_cuda:
        return target.copy_(source)
    staged = _empty_on_host(target).copy_(source)
    elements.write(
        _address_view(target), _address_view(staged), *_queue(target.device), wait=not non_blocking
    )
    return target


def _compute_on_host(operator, *args, **options):
    """Runs any operator that has no kernel here. Unlike a real one, it waits for the stream."""
    host_copies = {}

    def to_host(tensor):
        return host_copies.setdefault(tensor, tensor.cpu()) if tensor.is_cuda else tensor

    host_args, host_options = tree_map_only(torch.Tensor, to_host, (args, options))
    device = options.get("device") or next(iter(host_copies)).device
    if "device" in options:
        host_options["device"] = torch.device("cpu")
    result = operator(*host_args, **host_options)
    for tensor, host_copy in host_copies.items():
        if tensor.shape != host_copy.shape:
            tensor.data = host_copy.to(device)
        elif operator._schema.is_mutable:
            tensor.copy_(host_copy)
    originals = {host_copy: tensor for tensor, host_copy in host_copies.items()}
    return tree_map_only(
        torch.Tensor, lambda one: originals[one] if one in originals else one.to(device), result
    )


_kernels.impl(aten.empty_strided.default, _empty_strided)
_kernels.impl(aten.empty.memory_format, _empty)
_kernels.impl(aten.copy_.default, _copy)
_fallbacks.fallback(_compute_on_host)
# These touch no element, so the CPU's kernels serve.
for _name in ("as_strided", "view", "_reshape_alias", "view_as_real", "view_as_complex", "unfold"):
    _view = getattr(aten, _name).default
    _keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    _kernels.impl(_view, functools.partial(_view.redispatch, _keys))


# Device guards

# torch needs a guard for each device type. The CPU's guard does nothing, which is enough here.
_c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
_guards = (ctypes.c_void_p * 2).in_dll(_c10, "_ZN3c104impl26device_guard_impl_registryE")
_guards[_CUDA] = _guards[_CPU]


def _to(tensor, *args, **options):
    """Resolves a bare "cuda" to the current device, which the CPU's guard cannot do."""

    def resolved(arg):
        is_bare = isinstance(arg, str | torch.device) and str(arg) == "cuda"
        return torch.device("cuda", current_device()) if is_bare else arg

    options = {name: resolved(option) for name, option in options.items()}
    return torch._C.TensorBase.to(tensor, *map(resolved, args), **options)


torch.Tensor.to = _to
torch.Tensor.cuda = lambda tensor, device=None, **options: tensor.to(
    torch.device("cuda", _index(device)), **options
)
