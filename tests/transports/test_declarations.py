"""Our own declarations of CUDA's, NCCL's and DLPack's interfaces agree with the real headers."""

import importlib.metadata
import re
import subprocess

from tests.conftest import unavailable
from tests.support.cuda import build

# Two types are passed alike if they are of one kind and size, and so is what they point to.
PROGRAM = r"""
#include <type_traits>

#include "communicator.h"  // the stand-in's way of including cuda.h and nccl.h
#include "transport/common/cuda/api.h"
#include "transport/nccl/api.h"

template <class Ours, class Theirs>
constexpr bool alike() {
  if constexpr (std::is_pointer_v<Ours> != std::is_pointer_v<Theirs>) {
    return false;
  } else if constexpr (std::is_void_v<Ours> || std::is_same_v<Ours, tx::nccl::Config>) {
    return true;
  } else if constexpr (std::is_pointer_v<Ours>) {
    return alike<std::remove_cv_t<std::remove_pointer_t<Ours>>, std::remove_pointer_t<Theirs>>();
  } else {
    return sizeof(Ours) == sizeof(Theirs) && std::is_class_v<Ours> == std::is_class_v<Theirs>;
  }
}

template <class R, class... Ours, class S, class... Theirs>
constexpr bool agree(R (*)(Ours...), S (*)(Theirs...)) {
  return alike<R, S>() && (alike<Ours, Theirs>() && ...);
}

#define CHECK(api, name) static_assert(agree(decltype(api::name){}, decltype(&::name){}), #name);
#define CHECK_CUDA(name, ...) CHECK(tx::cuda::Api, name)
#define CHECK_NCCL(name, ...) CHECK(tx::nccl::Api, name)
TX_CUDA_CALLS(CHECK_CUDA)
TX_NCCL_CALLS(CHECK_NCCL)

constexpr ncclConfig_t kTheirs = NCCL_CONFIG_INITIALIZER;
static_assert(tx::nccl::Config{}.magic == kTheirs.magic);
static_assert(tx::nccl::Config{}.unset == kTheirs.cgaClusterSize);
"""
EQUAL = {
    "cuda::kSuccess": "CUDA_SUCCESS",
    "cuda::kOutOfMemory": "CUDA_ERROR_OUT_OF_MEMORY",
    "cuda::kAlreadyMapped": "CUDA_ERROR_ALREADY_MAPPED",
    "cuda::kImplicitCapture": "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT",
    "cuda::kNotReady": "CUDA_ERROR_NOT_READY",
    "cuda::kNonBlockingStream": "CU_STREAM_NON_BLOCKING",
    "cuda::kUntimedEvent": "CU_EVENT_DISABLE_TIMING",
    "cuda::kPortablePin": "CU_MEMHOSTREGISTER_PORTABLE",
    "cuda::kLazyPeerAccess": "CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS",
    "cuda::kRelaxedCapture": "CU_STREAM_CAPTURE_MODE_RELAXED",
    "cuda::kNotCapturing": "CU_STREAM_CAPTURE_STATUS_NONE",
    "cuda::kMemoryType": "CU_POINTER_ATTRIBUTE_MEMORY_TYPE",
    "cuda::kBufferId": "CU_POINTER_ATTRIBUTE_BUFFER_ID",
    "cuda::kDeviceOrdinal": "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL",
    "cuda::kHasIpcHandle": "CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE",
    "cuda::kRangeStart": "CU_POINTER_ATTRIBUTE_RANGE_START_ADDR",
    "cuda::kRangeSize": "CU_POINTER_ATTRIBUTE_RANGE_SIZE",
    "cuda::kHostMemory": "CU_MEMORYTYPE_HOST",
    "nccl::kSuccess": "ncclSuccess",
    "nccl::kInProgress": "ncclInProgress",
    "nccl::kBytes": "ncclUint8",
    "nccl::kOldestVersion": "NCCL_VERSION(2, 14, 0)",
}
CONFIG_FIELDS = ["size", "magic", "version", "blocking"]


# Each of our structs, theirs, and their name for each of our fields.
DLPACK_STRUCTS = {
    ("Version", "DLPackVersion"): {"major": "major", "minor": "minor"},
    ("Tensor", "DLTensor"): {
        "data": "data",
        "device_type": "device.device_type",
        "device_id": "device.device_id",
        "rank": "ndim",
        "code": "dtype.code",
        "bits": "dtype.bits",
        "lanes": "dtype.lanes",
        "shape": "shape",
        "strides": "strides",
        "byte_offset": "byte_offset",
    },
    ("ManagedTensor", "DLManagedTensorVersioned"): {
        "version": "version",
        "context": "manager_ctx",
        "deleter": "deleter",
        "flags": "flags",
        "tensor": "dl_tensor",
    },
    ("ExchangeTable", "DLPackExchangeAPI"): {
        "version": "header.version",
        "older_table": "header.prev_api",
        "allocate": "managed_tensor_allocator",
        "export_owned": "managed_tensor_from_py_object_no_sync",
        "import_owned": "managed_tensor_to_py_object_no_sync",
        "export_borrowed": "dltensor_from_py_object_no_sync",
    },
}
DLPACK_CONSTANTS = {
    "kMajorVersion": "DLPACK_MAJOR_VERSION",
    "kCpu": "kDLCPU",
    "kCuda": "kDLCUDA",
    "kCudaHost": "kDLCUDAHost",
}


def assert_compiles(program, checks, folders):
    source = program + "".join(f"static_assert({check});\n" for check in checks)
    includes = [f"-I{folder}" for folder in [build.ROOT / "csrc", *folders]]
    command = ["g++", "-std=c++20", "-fsyntax-only", *includes, "-xc++", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


def test_every_call_and_constant():
    try:
        headers = [build.header_of(package) for package in build.HEADERS]
    except build.CannotBuildError as error:
        unavailable(str(error))
    checks = [f"long(tx::{ours}) == long({theirs})" for ours, theirs in EQUAL.items()]
    checks += [
        f"offsetof(tx::nccl::Config, {f}) == offsetof(ncclConfig_t, {f})" for f in CONFIG_FIELDS
    ]
    assert_compiles(PROGRAM, checks, [build.HERE, *(header.parent for header in headers)])


def test_dlpack_against_the_header_in_torch():
    """DLPack's makers publish no Python package with its header, but torch ships a copy."""
    checks = [f"long({ours}) == long({theirs})" for ours, theirs in DLPACK_CONSTANTS.items()]
    for (ours, theirs), fields in DLPACK_STRUCTS.items():
        for our_field, their_field in fields.items():
            checks.append(f"offsetof({ours}, {our_field}) == offsetof({theirs}, {their_field})")
            checks.append(f"sizeof({ours}::{our_field}) == sizeof({theirs}::{their_field})")
    dtypes = re.findall(r'\{"(\w+)", (\d+),', (build.ROOT / "csrc/python/array.h").read_text())
    assert ("float32", "2") in dtypes
    for name, code in dtypes:
        family = name.rstrip("0123456789") if "_" not in name else name
        checks.append(f"{code} == kDL{family.capitalize().replace('Uint', 'UInt')}")
    program = '#include <ATen/dlpack.h>\n#include "python/dlpack.h"\nusing namespace tx::dlpack;\n'
    headers = importlib.metadata.distribution("torch").locate_file("torch/include")
    assert_compiles(program, checks, [headers])
