// Loads the CUDA driver at run time, and queries it about devices and memory.
//
// Nothing here needs a context. A failure throws kLimitExceeded if memory has run out, and
// otherwise kOther, with the name of the call. Thread-safe.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "transport/common/cuda/api.h"

namespace tx::cuda {

// Loads and initialises the driver, after which a forked child cannot use CUDA. Throws
// kBackendUnavailable if there is no driver or no GPU.
const Api& api();
// Throws unless `result` is kSuccess.
void check(const char* call, Result result);
#define TX_CUDA(call, ...) ::tx::cuda::check(#call, ::tx::cuda::api().call(__VA_ARGS__))

// Whether anything in the process has initialised the driver. This is quick, and does not
// initialise the driver.
bool started();
// Whether there is a driver to load. This does not initialise the driver either.
bool installed();

struct Device {
  std::string name, uuid;
  bool in_use;  // its primary context exists
};

int driver_version();
std::vector<Device> devices();
// The ordinals of the devices that have a primary context. This does not initialise the driver.
std::vector<int32_t> devices_in_use();

// One whole allocation of the driver, or one pinned range. Every field is 0 for memory that the
// driver does not know.
struct Buffer {
  unsigned type;          // a CUmemorytype, such as kHostMemory
  unsigned long long id;  // never reused
  int device;
  bool has_ipc_handle;
  uintptr_t start;
  size_t size;
};

Buffer buffer_at(uintptr_t address);

// The functions below never load or initialise the driver. Without one, nothing is pinned.

enum class Pinned { kNone, kPartial, kFull };

// How much of a range is pinned. The driver answers for one address at a time, so this samples the
// first byte, the last, and one in every `step`. A shorter pin or gap may be missed.
Pinned pinned(uintptr_t address, size_t size, size_t step);
// The device whose context has pinned the whole range as one piece, which a copy requires; or -1.
int pinned_by(uintptr_t address, size_t size);
// Whether that one byte is pinned.
bool is_pinned(uintptr_t address);

}  // namespace tx::cuda
