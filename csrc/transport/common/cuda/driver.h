// The CUDA driver, loaded at run time, and what it knows of devices and of memory. Thread-safe.
//
// Nothing here needs a context. A failure throws kLimitExceeded for want of memory, and otherwise
// kOther, with the name of the call.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "transport/common/cuda/api.h"

namespace tx::cuda {

// Loads and initialises the driver, after which a forked child cannot use CUDA. Throws
// kBackendUnavailable if there is no driver or no GPU.
const Api& api();
void check(const char* call, Result result);
#define TX_CUDA(call, ...) ::tx::cuda::check(#call, ::tx::cuda::api().call(__VA_ARGS__))

// Whether anything in the process has initialised the driver. It is quick, and does not do so.
bool started();
// Whether there is a driver to load. This does not initialise it either.
bool installed();

struct Device {
  std::string name, uuid;
  bool in_use;  // its primary context exists
};

int driver_version();
std::vector<Device> devices();
// Those that have a primary context. It starts no CUDA.
std::vector<int32_t> devices_in_use();

// One whole allocation of the driver's, or one pin. All is 0 for memory that it does not know.
struct Buffer {
  unsigned type;
  unsigned long long id;  // never given to another
  int device;
  bool has_ipc_handle;
  uintptr_t start;
  size_t size;
};

Buffer buffer_at(uintptr_t address);

// The rest asks only a driver that is running already.

enum class Pinned { kNone, kPartial, kFull };

// The driver answers for one address at a time, so this asks about the first byte, the last, and
// one in every `step`. A pin or a gap that is shorter than that may be missed.
Pinned pinned(uintptr_t address, size_t size, size_t step);
// The device whose context has pinned all of the range in one piece, as a copy needs it; or -1.
int pinned_by(uintptr_t address, size_t size);
// Whether that one byte is pinned.
bool is_pinned(uintptr_t address);

}  // namespace tx::cuda
