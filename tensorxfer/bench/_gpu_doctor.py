"""Reports, for `doctor`, the GPUs and their libraries, and which GPU routes work."""

from tensorxfer import BackendUnavailable, system
from tensorxfer.bench._array_ops import gpu_library
from tensorxfer.bench._devices import SHARED_GPU_NOTE, simulate_two_hosts
from tensorxfer.bench._errors import UsageError, describe
from tensorxfer.bench._trial import FAILURES, attempt, show

_DEVICE = "cuda:0"
_NO_GPU_REMEDY = (
    "If the machine has one, `nvidia-smi` should list it. Check CUDA_VISIBLE_DEVICES, and give a "
    "container the GPU (with Docker, --gpus all). Host tensors need none."
)
_REMEDIES = {
    "cuda_ipc": "Let the processes share the GPU and /dev/shm (with Docker, --ipc host). Until "
    "then, auto goes through pinned memory.",
    "nccl": "NCCL_DEBUG=INFO shows more. Only an endpoint that names nccl uses it.",
    "pinned memory": "Check that the GPU has free memory, and that its compute mode lets two "
    "processes use it (nvidia-smi -c DEFAULT).",
}


def examine_gpus() -> None:
    try:
        cuda = system.cuda_info()
    except BackendUnavailable as error:
        show("GPU routes", "not tried", why=describe(error), remedy=_NO_GPU_REMEDY)
        return
    major, minor = cuda["version"]
    show("NVIDIA driver", f"for CUDA {major}.{minor}")
    for ordinal, gpu in enumerate(cuda["gpus"]):
        show(f"cuda:{ordinal}", gpu["name"], UUID=gpu["uuid"])
    try:
        library = gpu_library()  # first, since torch may bring an NCCL of its own
    except UsageError as error:
        _examine_nccl()
        show("GPU routes", "not tried", why=describe(error))
        return
    has_nccl = _examine_nccl()
    show("GPU tensors", f"{library}'s, with both processes on {_DEVICE}")
    _examine("cuda_ipc", "cuda_ipc", library)
    if has_nccl:
        _examine("nccl", "nccl", library)
    _examine("pinned memory", "shm,tcp", library)


def _examine_nccl() -> bool:
    try:
        version = system.nccl_version()
    except BackendUnavailable as error:
        show("NCCL", "does not load", why=describe(error))
        return False
    show("NCCL", ".".join(map(str, version)))
    return True


def _examine(row: str, backend: str, library: str) -> None:
    is_nccl = backend == "nccl"
    try:
        attempt(backend, library, _DEVICE, simulate_two_hosts() if is_nccl else {})
    except FAILURES as error:
        show(row, "does not work", why=describe(error), remedy=_REMEDIES[row])
    else:
        show(row, "works", note=SHARED_GPU_NOTE if is_nccl else "")
