// The part of NCCL's API that the library calls, declared here so that a build needs no NCCL
// header. tests/transports/test_declarations.py checks it against nccl.h.
#pragma once

#include <climits>
#include <cstddef>

namespace tx::nccl {

using Result = int;
using Handle = void*;  // a communicator or a stream

constexpr Result kSuccess = 0, kInProgress = 7;
constexpr int kBytes = 1;              // the ncclDataType_t for bytes
constexpr int kOldestVersion = 21400;  // the first with non-blocking communicators

struct UniqueId {
  char bytes[128];
};

// ncclConfig_t as kOldestVersion defines it. Later versions use defaults for their further fields.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = kOldestVersion;
  int blocking = 0;
  int unset = INT_MIN;  // padding in that version, and a setting in later ones
};

// clang-format off
#define TX_NCCL_CALLS(X) \
  X(ncclGetVersion, Result, int*) \
  X(ncclGetErrorString, const char*, Result) \
  X(ncclGetLastError, const char*, Handle) \
  X(ncclGetUniqueId, Result, UniqueId*) \
  X(ncclCommInitRankConfig, Result, Handle*, int, UniqueId, int, Config*) \
  X(ncclCommGetAsyncError, Result, Handle, Result*) \
  X(ncclCommAbort, Result, Handle) \
  X(ncclGroupStart, Result, void) \
  X(ncclGroupEnd, Result, void) \
  X(ncclSend, Result, const void*, size_t, int, int, Handle, Handle) \
  X(ncclRecv, Result, void*, size_t, int, int, Handle, Handle)
// clang-format on

struct Api {
#define TX_DECLARE(name, Return, ...) Return (*name)(__VA_ARGS__);
  TX_NCCL_CALLS(TX_DECLARE)
#undef TX_DECLARE
};

}  // namespace tx::nccl
