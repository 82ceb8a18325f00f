#include "memory.h"

#include <sys/mman.h>

#include <cstring>

#include "streams.h"

namespace stand_in {
namespace {

constexpr size_t kAddressSpace = size_t{64} << 30;
constexpr size_t kAlignment = 256;  // the least that CUDA promises
constexpr int kJunk = 0xa5;
constexpr Error kNotAllocated{CUDA_ERROR_INVALID_VALUE, "no such allocation begins there"};

CUdeviceptr first_address = 0;

std::byte* map_pages(size_t size, int protection) {
  void* pages = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  return static_cast<std::byte*>(pages);
}

size_t free_bytes(const Context& context) {
  size_t left = driver.capacity;
  for (const auto& [_, block] : driver.device_memory) {
    if (block.context != &context || block.kind == Block::kImported || !block.references) continue;
    left -= std::min(left, block.size);
  }
  return left;
}

CUdeviceptr allocate(Block::Kind kind, Context& context, size_t size) {
  require(size > 0, CUDA_ERROR_INVALID_VALUE, "the size is 0");
  require(size <= free_bytes(context), CUDA_ERROR_OUT_OF_MEMORY);
  return place({.kind = kind, .context = &context, .size = size, .bytes = junk(size)});
}

Block& block_at(Blocks& blocks, CUdeviceptr start, Block::Kind kind, Error otherwise) {
  Block* block = touching(blocks, start);
  if (!block || block->start != start || block->kind != kind || !block->references) throw otherwise;
  return *block;
}

}  // namespace

Block* touching(Blocks& blocks, CUdeviceptr start, size_t size, size_t unit) {
  const auto after = blocks.lower_bound((start + size + unit - 1) / unit * unit);
  if (after == blocks.begin()) return nullptr;
  Block& last = std::prev(after)->second;
  return last.start + last.size > start / unit * unit ? &last : nullptr;
}

void release(Blocks& blocks, CUdeviceptr start, Block::Kind kind, Error otherwise) {
  // cuMemFree finds the context from the address, and UCX counts on that.
  if (&blocks != &driver.device_memory || kind != Block::kPlain) current_context();
  forbid_during_capture();
  Block& block = block_at(blocks, start, kind, otherwise);
  if (--block.references > 0) return;
  synchronize(*block.context);
  blocks.erase(start);
}

std::shared_ptr<std::byte> junk(size_t size) {
  std::byte* pages = map_pages(size, PROT_READ | PROT_WRITE);
  std::memset(pages, kJunk, size);
  return {pages, [size](std::byte* pages) { munmap(pages, size); }};
}

bool is_device_address(CUdeviceptr address) {
  return first_address && address - first_address < kAddressSpace;
}

CUdeviceptr place(Block block) {
  if (!first_address) first_address = CUdeviceptr(map_pages(kAddressSpace, PROT_NONE));
  block.start = first_address;
  for (const auto& [start, other] : driver.device_memory) {
    if (block.start + block.size <= start) break;
    block.start = (start + other.size + kAlignment - 1) / kAlignment * kAlignment;
  }
  require(is_device_address(block.start + block.size), CUDA_ERROR_OUT_OF_MEMORY);
  block.id = ++driver.last_id;
  return driver.device_memory.emplace(block.start, block).first->first;
}

std::byte* device_bytes(CUdeviceptr start, size_t size, const Context* context) {
  const Block* block = touching(driver.device_memory, start);
  require(block && block->holds(start, size), CUDA_ERROR_INVALID_VALUE,
          "the range is not inside one live device allocation");
  require(!context || block->context == context, CUDA_ERROR_INVALID_VALUE,
          "the memory is of another context");
  return block->bytes.get() + (start - block->start);
}

extern "C" {

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return call([&] {
    *free = free_bytes(current_context());
    *total = driver.capacity;
  });
}

CUresult cuMemAlloc(CUdeviceptr* start, size_t size) {
  return call([&] {
    forbid_during_capture();
    *start = allocate(Block::kPlain, current_context(), size);
  });
}

CUresult cuMemFree(CUdeviceptr start) {
  return call([&] {
    const Block* block = touching(driver.device_memory, start);
    if (block && block->kind == Block::kPooled) {  // freeing pool memory does not synchronize
      block_at(driver.device_memory, start, Block::kPooled, kNotAllocated);
      driver.device_memory.erase(start);
    } else if (start) {
      release(driver.device_memory, start, Block::kPlain, kNotAllocated);
    }
  });
}

CUresult cuMemAllocAsync(CUdeviceptr* start, size_t size, CUstream stream) {
  return call([&] { *start = allocate(Block::kPooled, *stream_of(stream)->context, size); });
}

CUresult cuMemFreeAsync(CUdeviceptr start, CUstream handle) {
  auto step = [start] {
    driver.device_memory.erase(start);
    return true;
  };
  return call([&] {
    const auto stream = stream_of(handle);
    block_at(driver.device_memory, start, Block::kPooled, kNotAllocated).references = 0;
    enqueue(stream, {"a free", step});
  });
}

}  // extern "C"
}  // namespace stand_in
