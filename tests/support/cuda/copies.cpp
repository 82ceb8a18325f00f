// Copies and fills. Addresses are checked at the call, and again when the work runs.
#include <cstring>

#include "memory.h"
#include "streams.h"

namespace stand_in {
namespace {

enum class Memory { kDevice, kPinned, kPageable };

// One end of a copy.
struct Range {
  Range(CUdeviceptr start, size_t size) : start(start), size(size), memory(classify()) {}

  Memory classify() const {
    if (is_device_address(start)) {
      device_bytes(start, size);
      return Memory::kDevice;
    }
    const Block* pin = touching(driver.pins, start, size);
    // This is no violation: a caller cannot reliably detect another library's pin beforehand.
    require(!pin || pin->holds(start, size), CUDA_ERROR_INVALID_VALUE);
    return pin ? Memory::kPinned : Memory::kPageable;
  }

  std::byte* bytes() const {
    if (memory == Memory::kDevice) return device_bytes(start, size);
    require(memory == Memory::kPageable || touching(driver.pins, start), CUDA_ERROR_INVALID_VALUE,
            "the memory is no longer pinned");
    return reinterpret_cast<std::byte*>(start);
  }

  CUdeviceptr start;
  size_t size;
  Memory memory;
};

void copy(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream handle) {
  current_context();
  const auto stream = stream_of(handle);
  if (size == 0) return;
  require(target && source, CUDA_ERROR_INVALID_VALUE, "an address is null");
  require(target - source >= size && source - target >= size, CUDA_ERROR_INVALID_VALUE,
          "the ranges overlap");
  const Range to(target, size), from(source, size);
  // A pageable source is staged before the call returns, but reaches the device in stream order.
  std::vector<std::byte> staged;
  if (from.memory == Memory::kPageable && to.memory == Memory::kDevice) {
    staged.assign(from.bytes(), from.bytes() + size);
  }
  auto step = [=, staged = std::move(staged)] {
    std::memcpy(to.bytes(), staged.empty() ? from.bytes() : staged.data(), size);
    return true;
  };
  const Position end = enqueue(stream, {"a copy", std::move(step)});
  const bool within_host = from.memory != Memory::kDevice && to.memory != Memory::kDevice;
  if (within_host || to.memory == Memory::kPageable) wait_for(end);
}

}  // namespace

extern "C" {

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return call([&] { copy(to, from, size, stream); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return call([&] { copy(to, from, size, stream); });
}

CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                            CUmemcpyAttributes*, size_t*, size_t, CUstream stream) {
  return call([&] {
    for (size_t i = 0; i < count; ++i) copy(to[i], from[i], sizes[i], stream);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr start, unsigned char value, size_t size, CUstream handle) {
  auto step = [=] {
    std::memset(device_bytes(start, size), value, size);
    return true;
  };
  return call([&] {
    current_context();
    const auto stream = stream_of(handle);
    if (size == 0) return;
    device_bytes(start, size, stream->context);
    enqueue(stream, {"a fill", step});
  });
}

}  // extern "C"
}  // namespace stand_in
