// Pinned host memory.
#include "memory.h"
#include "streams.h"

namespace stand_in {
namespace {

void pin(Block::Kind kind, void* pointer, size_t size, std::shared_ptr<std::byte> bytes) {
  const auto start = CUdeviceptr(pointer);
  Context& context = current_context();
  forbid_during_capture();
  require(size > 0, CUDA_ERROR_INVALID_VALUE, "the size is 0");
  require(!is_device_address(start), CUDA_ERROR_INVALID_VALUE, "that is device memory");
  require(!touching(driver.pins, start, size, driver.exclusive_unit),
          CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  driver.pins.emplace(start, Block{kind, &context, start, size, bytes, ++driver.last_id});
}

}  // namespace

extern "C" {

CUresult cuMemHostRegister(void* start, size_t size, unsigned) {
  return call([&] { pin(Block::kRegistered, start, size, nullptr); });
}

CUresult cuMemHostUnregister(void* start) {
  return call([&] {
    release(driver.pins, CUdeviceptr(start), Block::kRegistered,
            {CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "no registration begins there"});
  });
}

CUresult cuMemHostAlloc(void** start, size_t size, unsigned) {
  return call([&] {
    const auto bytes = junk(size);
    pin(Block::kHostAllocated, bytes.get(), size, bytes);
    *start = bytes.get();
  });
}

CUresult cuMemFreeHost(void* start) {
  return call([&] {
    release(driver.pins, CUdeviceptr(start), Block::kHostAllocated,
            {CUDA_ERROR_INVALID_VALUE, "no pinned allocation begins there"});
  });
}

}  // extern "C"
}  // namespace stand_in
