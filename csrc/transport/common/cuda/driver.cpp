#include "transport/common/cuda/driver.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <atomic>

#include "base/fd.h"

namespace tx::cuda {
namespace {

constexpr const char* kLibrary = "libcuda.so.1";  // never closed

// Looking for a library that is not loaded takes microseconds, so the search is repeated only after
// the process has loaded another library.
void* driver_if_loaded() {
  static std::atomic<void*> driver = nullptr;
  static std::atomic<unsigned long long> looked_at = 0;
  if (driver) return driver;
  unsigned long long loads = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* first, size_t, void* out) {
        *static_cast<unsigned long long*>(out) = first->dlpi_adds;
        return 1;
      },
      &loads);
  if (looked_at == loads) return driver;
  if (void* found = dlopen(kLibrary, RTLD_LAZY | RTLD_NOLOAD)) driver = found;
  looked_at = loads;
  return driver;
}

// The calls that this driver lacks are null.
Api import_from(void* driver) {
  Api api;
#define TX_IMPORT(name, ...) api.name = reinterpret_cast<decltype(api.name)>(dlsym(driver, #name));
  TX_CUDA_CALLS(TX_IMPORT)
#undef TX_IMPORT
  return api;
}

const Api* api_if_loaded() {
  void* driver = driver_if_loaded();
  if (!driver) return nullptr;
  static const Api api = import_from(driver);
  return &api;
}

std::string describe(const Api& api, Result result) {
  const char *name = nullptr, *text = nullptr;
  api.cuGetErrorName(result, &name);
  api.cuGetErrorString(result, &text);
  return name && text ? concat(text, " (", name, ")") : concat("error ", result);
}

const Api& start() {
  if (!dlopen(kLibrary, RTLD_NOW | RTLD_LOCAL)) {
    throw Error(ErrorCode::kBackendUnavailable, "there is no GPU: no NVIDIA driver is installed (",
                dlerror(), ")");
  }
  const Api& api = *api_if_loaded();
#define TX_REQUIRE(name, ...)                                                                      \
  if (!api.name) {                                                                                 \
    throw Error(ErrorCode::kBackendUnavailable, "the NVIDIA driver is too old: it has no ", #name, \
                ". Install one for CUDA 12 or later");                                             \
  }
  TX_CUDA_CALLS(TX_REQUIRE)
#undef TX_REQUIRE
  if (Result result = api.cuInit(0)) {
    throw Error(ErrorCode::kBackendUnavailable,
                "there is no GPU that this process can use: ", describe(api, result));
  }
  return api;
}

std::string text_of(const Uuid& uuid) {
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    for (int shift : {4, 0}) text += "0123456789abcdef"[uuid.bytes[i] >> shift & 15];
  }
  return text;
}

// Queries the first `count` attributes. Unlike cuPointerGetAttribute, cuPointerGetAttributes does
// not fail on memory that CUDA has never seen.
Buffer query(const Api& api, uintptr_t address, unsigned count) {
  Buffer buffer{};
  unsigned has_ipc_handle = 0;  // CUDA says only "a boolean", so allow for 1 or 4 bytes
  int attributes[] = {kMemoryType,   kBufferId,   kDeviceOrdinal,
                      kHasIpcHandle, kRangeStart, kRangeSize};
  void* values[] = {&buffer.type,    &buffer.id,    &buffer.device,
                    &has_ipc_handle, &buffer.start, &buffer.size};
  if (api.cuPointerGetAttributes(count, attributes, values, address) || !buffer.type) return {};
  buffer.has_ipc_handle = has_ipc_handle;
  return buffer;
}

}  // namespace

const Api& api() {
  static const Api& started = start();
  return started;
}

void check(const char* call, Result result) {
  if (result == kSuccess) return;
  throw Error(result == kOutOfMemory ? ErrorCode::kLimitExceeded : ErrorCode::kOther, call, ": ",
              describe(api(), result));
}

bool started() {
  static std::atomic<unsigned> started_in = -1;  // a fork generation
  if (started_in == fork_generation()) return true;
  const Api* api = api_if_loaded();
  int count;
  if (!api || api->cuDeviceGetCount(&count) != kSuccess || count == 0) return false;
  started_in = fork_generation();
  return true;
}

bool installed() { return dlopen(kLibrary, RTLD_NOW | RTLD_LOCAL); }

int driver_version() {
  int version;
  TX_CUDA(cuDriverGetVersion, &version);
  return version;
}

std::vector<Device> devices() {
  int count;
  TX_CUDA(cuDeviceGetCount, &count);
  std::vector<Device> found;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    int device, active;
    unsigned flags;
    char name[256];
    Uuid uuid;
    TX_CUDA(cuDeviceGet, &device, ordinal);
    TX_CUDA(cuDeviceGetName, name, sizeof name, device);
    TX_CUDA(cuDeviceGetUuid_v2, &uuid, device);
    TX_CUDA(cuDevicePrimaryCtxGetState, device, &flags, &active);
    found.push_back({name, text_of(uuid), active != 0});
  }
  return found;
}

std::vector<int32_t> devices_in_use() {
  std::vector<int32_t> ordinals;
  int count = 0;
  if (started()) api().cuDeviceGetCount(&count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    int device, active = 0;
    unsigned flags;
    if (!api().cuDeviceGet(&device, ordinal))
      api().cuDevicePrimaryCtxGetState(device, &flags, &active);
    if (active) ordinals.push_back(ordinal);
  }
  return ordinals;
}

bool is_pinned(uintptr_t address) {
  const Api* api = api_if_loaded();
  return api && query(*api, address, 1).type == kHostMemory;
}

Buffer buffer_at(uintptr_t address) { return query(api(), address, 6); }

Pinned pinned(uintptr_t address, size_t size, size_t step) {
  if (!api_if_loaded() || size == 0) return Pinned::kNone;
  const bool last = is_pinned(address + size - 1);
  for (size_t offset = 0; offset < size; offset += std::max<size_t>(step, 1)) {
    if (is_pinned(address + offset) != last) return Pinned::kPartial;
  }
  return last ? Pinned::kFull : Pinned::kNone;
}

int pinned_by(uintptr_t address, size_t size) {
  const Api* api = api_if_loaded();
  if (!api || size == 0) return -1;
  const Buffer first = query(*api, address, 3), last = query(*api, address + size - 1, 3);
  return first.type == kHostMemory && first.id && first.id == last.id ? first.device : -1;
}

}  // namespace tx::cuda
