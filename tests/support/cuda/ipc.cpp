// Device memory between processes. An exported allocation moves into a System V segment that is
// marked as removed at once: Linux lets others attach it for as long as anybody has it attached.
// So it takes no descriptor, leaves no file, and outlives its exporter only while it is mapped.
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "memory.h"

namespace stand_in {
namespace {

constexpr uint64_t kHandleMagic = 0x6e692d646e617473;

struct Handle {
  uint64_t magic, start, size;
  int segment, exporter, gpu, unused;  // with no padding, so that handles compare as bytes
};
static_assert(sizeof(Handle) <= sizeof(CUipcMemHandle));

// Gives null if the segment is gone.
std::shared_ptr<std::byte> attach(int segment, size_t size) {
  void* pages = shmat(segment, nullptr, 0);
  if (pages == MAP_FAILED) return nullptr;
  madvise(pages, size, MADV_DONTFORK);
  return {static_cast<std::byte*>(pages), shmdt};
}

void share(Block& block) {
  const int segment = shmget(IPC_PRIVATE, block.size, 0600);
  const auto bytes = attach(segment, block.size);
  shmctl(segment, IPC_RMID, nullptr);
  require(bytes != nullptr, CUDA_ERROR_OUT_OF_MEMORY, "the stand-in got no shared memory");
  std::memcpy(bytes.get(), block.bytes.get(), block.size);
  block.bytes = bytes;
  block.segment = segment;
}

bool has_peer_access() {
  const char* denied = std::getenv("STAND_IN_NO_PEER_ACCESS");
  return !denied || std::strcmp(denied, "1") != 0;
}

CUdeviceptr open_handle(const Handle& handle, unsigned flags) {
  Context& context = current_context();
  require(flags <= CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, CUDA_ERROR_INVALID_VALUE, "no such flags");
  require(handle.magic == kHandleMagic, CUDA_ERROR_INVALID_VALUE);
  require(handle.exporter != getpid(), CUDA_ERROR_INVALID_CONTEXT,
          "a process cannot open its own handle");
  require(handle.gpu == context.gpu || (flags && has_peer_access()),
          CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
  for (auto& [start, block] : driver.device_memory) {
    if (block.segment != handle.segment || block.context != &context || !block.references) continue;
    ++block.references;
    return start;
  }
  // Fail if the exporter has reused these addresses while their previous allocation is mapped here.
  for (const auto& [_, block] : driver.device_memory) {
    const bool overlaps = block.exported_at < handle.start + handle.size &&
                          handle.start < block.exported_at + block.size;
    require(block.exporter != handle.exporter || block.context != &context || !overlaps,
            CUDA_ERROR_ALREADY_MAPPED);
  }
  const auto bytes = attach(handle.segment, handle.size);
  require(bytes != nullptr, CUDA_ERROR_INVALID_HANDLE);  // freed, or its exporter has died
  return place({.kind = Block::kImported,
                .context = &context,
                .size = handle.size,
                .bytes = bytes,
                .segment = handle.segment,
                .exporter = handle.exporter,
                .exported_at = handle.start});
}

}  // namespace

extern "C" {

CUresult cuIpcGetMemHandle(CUipcMemHandle* out, CUdeviceptr address) {
  return call([&] {
    current_context();
    Block* block = touching(driver.device_memory, address);
    require(block, CUDA_ERROR_INVALID_VALUE, "that is not device memory");
    require(block->kind == Block::kPlain, CUDA_ERROR_INVALID_VALUE);
    if (block->segment < 0) share(*block);
    const Handle handle{kHandleMagic,   block->start, block->size,
                        block->segment, getpid(),     block->context->gpu};
    *out = {};
    std::memcpy(out, &handle, sizeof handle);
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* start, CUipcMemHandle opaque, unsigned flags) {
  Handle handle;
  std::memcpy(&handle, &opaque, sizeof handle);
  return call([&] { *start = open_handle(handle, flags); });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr start) {
  return call([&] {
    const Block* block = touching(driver.device_memory, start);
    require(!block || block->context == &current_context(), CUDA_ERROR_INVALID_CONTEXT,
            "another context opened it");
    release(driver.device_memory, start, Block::kImported,
            {CUDA_ERROR_INVALID_VALUE, "no mapping begins there"});
  });
}

}  // extern "C"
}  // namespace stand_in
