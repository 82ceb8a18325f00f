#include "transport/common/cuda/changes.h"

#include <map>

#include "base/fd.h"
#include "memory/delta.h"
#include "transport/common/cuda/compare.h"
#include "transport/common/cuda/context.h"

namespace tx::cuda {
namespace {

constexpr const char* kComparePtx =
#include "transport/common/cuda/compare.ptx.inc"
    ;

struct CompareKernel {
  // It has a Context of its own, or it would keep the shared one's pool of events for good.
  explicit CompareKernel(int device)
      : module(load_module(std::make_shared<Context>(device), kComparePtx)) {
    TX_CUDA(cuModuleGetFunction, &function, module.get(), "tx_compare");
  }

  const Owned<Handle> module;
  Handle function;
};

// A kernel stays loaded until the process ends, since unloading it may wait for the whole device.
Handle compare_kernel(int device) {
  struct Loaded {
    std::mutex mutex;
    std::map<int, CompareKernel> kernels;
  };
  Loaded& loaded = process_singleton<Loaded>();
  std::lock_guard lock(loaded.mutex);
  return loaded.kernels.try_emplace(device, device).first->second.function;
}

// A kernel that touches a bad address would leave the application's context unusable.
void check_on_device(int device, uintptr_t address, size_t size) {
  for (uintptr_t byte : {address, address + size - 1}) {
    const Buffer buffer = buffer_at(byte);
    if (byte < address || !buffer.type || buffer.type == kHostMemory || buffer.device != device) {
      throw Error(ErrorCode::kBadValue, "The ", size, " bytes at address ", address,
                  " are not in the memory of cuda:", device, ".");
    }
  }
}

struct RelaxedCapture {
  RelaxedCapture() { relax_capture_mode(); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { restore_capture_mode(); }
};

}  // namespace

void find_changes(int device, uintptr_t before, uintptr_t after, uintptr_t mask, size_t size) {
  if ((before | after | size) % delta::kBlockBytes) {
    throw Error(ErrorCode::kBadValue, "The ", size, " bytes at addresses ", before, " and ", after,
                " cannot be compared. All three must be multiples of ", delta::kBlockBytes, ".");
  }
  const ContextPtr context = Context::of(device);
  const Context::Scope scope(*context);
  const RelaxedCapture capture_mode;
  const Handle function = compare_kernel(device);
  if (size == 0) return;
  check_on_device(device, before, size);
  check_on_device(device, after, size);
  check_on_device(device, mask, size / delta::kBytesPerMaskByte);

  const Owned<Handle> stream = make_stream(context);
  kernel::Comparison job{before, after, mask, size};
  void* parameters[] = {&job};
  TX_CUDA(cuLaunchKernel, function, (size - 1) / kernel::kTileBytes + 1, 1, 1, kernel::kThreads, 1,
          1, 0, stream.get(), parameters, nullptr);
  TX_CUDA(cuStreamSynchronize, stream.get());
}

}  // namespace tx::cuda
