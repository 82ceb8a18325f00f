// Queries about an address: its attributes and its allocation.
#include <cstring>

#include "memory.h"

namespace stand_in {
namespace {

const Block* known(CUdeviceptr address) {
  if (is_device_address(address)) return touching(driver.device_memory, address);
  return touching(driver.pins, address, 1, driver.visible_unit);
}

void get_attribute(void* out, CUpointer_attribute attribute, const Block* block) {
  auto answer = [&](auto value) { std::memcpy(out, &value, sizeof value); };
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      if (!block) return answer(0u);
      return answer(is_device_address(block->start) ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST);
    case CU_POINTER_ATTRIBUTE_CONTEXT:  // a pool belongs to a device, and to no context
      return answer(block && block->kind != Block::kPooled ? block->context : nullptr);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return answer(block ? block->context->ordinal : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return answer(block ? block->id : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return answer(block ? block->start : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return answer(block ? block->size : 0);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return answer(unsigned(block && block->kind == Block::kPlain));
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return answer(0u);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      return answer(uint64_t{0});
    default:
      throw Error{CUDA_ERROR_INVALID_VALUE, "the stand-in has no such attribute"};
  }
}

}  // namespace

extern "C" {

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  return call([&] {
    for (unsigned i = 0; i < count; ++i) get_attribute(values[i], attributes[i], known(address));
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return call([&] {
    require(known(address), CUDA_ERROR_INVALID_VALUE);
    get_attribute(value, attribute, known(address));
  });
}

// The only settable attribute is SYNC_MEMOPS. It affects synchronous copies, which the stand-in
// lacks.
CUresult cuPointerSetAttribute(const void*, CUpointer_attribute, CUdeviceptr address) {
  return call([&] { require(known(address), CUDA_ERROR_INVALID_VALUE); });
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* size, CUdeviceptr address) {
  return call([&] {
    const Block* block = known(address);
    require(block, CUDA_ERROR_NOT_FOUND);
    if (start) *start = block->start;
    if (size) *size = block->size;
  });
}

}  // extern "C"
}  // namespace stand_in
