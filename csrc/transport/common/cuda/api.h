// The part of CUDA's driver API that the library calls, declared here so that a build needs no
// toolkit. tests/transports/test_declarations.py checks it against cuda.h.
//
// The runtime API is not used, because it records a failure as the last error, which torch would
// later report as its own.
#pragma once

#include <cstddef>

namespace tx::cuda {

using Result = int;
using Handle = void*;  // a context, stream, event, module or function
using Address = unsigned long long;

struct Uuid {
  char bytes[16];
};
struct IpcHandle {
  char bytes[64];
};

constexpr Result kSuccess = 0, kOutOfMemory = 2, kAlreadyMapped = 208, kNotReady = 600,
                 kImplicitCapture = 906;
constexpr unsigned kNonBlockingStream = 1, kUntimedEvent = 2, kPortablePin = 1, kLazyPeerAccess = 1;
constexpr int kRelaxedCapture = 2, kNotCapturing = 0;
// Pointer attributes. kHostMemory is a value of the attribute kMemoryType.
constexpr int kMemoryType = 2, kBufferId = 7, kDeviceOrdinal = 9, kHasIpcHandle = 10,
              kRangeStart = 11, kRangeSize = 12;
constexpr unsigned kHostMemory = 1;

// clang-format off
#define TX_CUDA_CALLS(X) \
  X(cuInit, unsigned) \
  X(cuDriverGetVersion, int*) \
  X(cuGetErrorName, Result, const char**) \
  X(cuGetErrorString, Result, const char**) \
  X(cuDeviceGetCount, int*) \
  X(cuDeviceGet, int*, int) \
  X(cuDeviceGetName, char*, int, int) \
  X(cuDeviceGetUuid_v2, Uuid*, int) \
  X(cuDevicePrimaryCtxGetState, int, unsigned*, int*) \
  X(cuDevicePrimaryCtxRetain, Handle*, int) \
  X(cuDevicePrimaryCtxRelease_v2, int) \
  X(cuCtxPushCurrent_v2, Handle) \
  X(cuCtxPopCurrent_v2, Handle*) \
  X(cuCtxGetCurrent, Handle*) \
  X(cuThreadExchangeStreamCaptureMode, int*) \
  X(cuStreamCreate, Handle*, unsigned) \
  X(cuStreamDestroy_v2, Handle) \
  X(cuStreamIsCapturing, Handle, int*) \
  X(cuStreamQuery, Handle) \
  X(cuStreamSynchronize, Handle) \
  X(cuEventCreate, Handle*, unsigned) \
  X(cuEventRecord, Handle, Handle) \
  X(cuEventQuery, Handle) \
  X(cuEventSynchronize, Handle) \
  X(cuEventDestroy_v2, Handle) \
  X(cuMemAlloc_v2, Address*, size_t) \
  X(cuMemFree_v2, Address) \
  X(cuMemHostRegister_v2, void*, size_t, unsigned) \
  X(cuMemHostUnregister, void*) \
  X(cuMemcpyAsync, Address, Address, size_t, Handle) \
  X(cuPointerGetAttributes, unsigned, int*, void**, Address) \
  X(cuIpcGetMemHandle, IpcHandle*, Address) \
  X(cuIpcOpenMemHandle_v2, Address*, IpcHandle, unsigned) \
  X(cuIpcCloseMemHandle, Address) \
  X(cuModuleLoadData, Handle*, const void*) \
  X(cuModuleGetFunction, Handle*, Handle, const char*) \
  X(cuModuleUnload, Handle) \
  X(cuLaunchKernel, Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    Handle, void**, void**)
// clang-format on

struct Api {
#define TX_DECLARE(name, ...) Result (*name)(__VA_ARGS__);
  TX_CUDA_CALLS(TX_DECLARE)
#undef TX_DECLARE
};

}  // namespace tx::cuda
