#include "python/snapshot.h"

#include <set>
#include <thread>

#include "python/deadline.h"
#include "transport/common/cuda/gpus.h"
#include "transport/common/cuda/stream.h"

namespace tx {
namespace {

void wait_for_streams(const Payload& payload) {
  wait_interruptibly(kNever, [&, began = Clock::now()](Time until) {
    while (!payload.fence->passed()) {
      if (Clock::now() >= until) return false;
      std::this_thread::sleep_for(backoff_after(Clock::now() - began));
    }
    return true;
  });
}

std::vector<pool::Block> copy_host_tensors(Payload& payload) {
  constexpr size_t kSlice = 16 * MiB;
  std::vector<pool::Block> blocks;
  auto region = payload.regions.begin();
  size_t copied = 0;
  wait_interruptibly(kNever, [&](Time until) {
    for (; region != payload.regions.end(); ++region) {
      const size_t size = region->view.size;
      if (region->on_gpu() && size > 0) continue;
      if (copied == 0) blocks.push_back(pool::allocate(size));
      if (copied == 0 && !region->hold()) throw resized_during_call();
      while (copied < size) {
        const size_t slice = std::min(size - copied, kSlice);
        pack(region->view, copied, slice, blocks.back().get() + copied);
        copied += slice;
        if (slice == kSlice && Clock::now() >= until) return false;
      }
      *region = Region({blocks.back().get(), std::exchange(copied, 0)});
      payload.manifest.tensors[region - payload.regions.begin()].pinned_by = kHost;
    }
    return true;
  });
  return blocks;
}

// Array libraries differ in how they index, so the gather kernel makes these copies.
std::vector<std::shared_ptr<void>> gather_gpu_parts(Payload& payload, const References& originals) {
  std::set<size_t> whole;
  for (const auto& [index, tensor] : originals.on_gpu) whole.insert(index);
  std::vector<std::shared_ptr<void>> parts;
  for (size_t i = 0; i < payload.regions.size(); ++i) {
    Region& region = payload.regions[i];
    if (!region.on_gpu() || whole.contains(i)) continue;
    if (payload.fence) wait_for_streams(payload);
    if (!region.hold()) throw resized_during_call();
    WithoutGil released;
    const int device = region.device;
    const Gpus::Memory memory = cuda::gpus().allocate(device, region.view.size);
    const std::optional<Error> error =
        error_of([&] { cuda::pack_and_wait(region, memory.address, false); });
    cuda::restore_capture_mode();
    if (error) throw *error;
    region = Region({reinterpret_cast<void*>(memory.address), region.view.size});
    region.device = device;
    parts.push_back(memory.owner);
  }
  return parts;
}

References clone_gpu_tensors(Payload& payload, const References& originals) {
  nb::list clones;
  for (const auto& [index, tensor] : originals.on_gpu) {
    clones.append(call_python("tensorxfer._values.arrays", "clone", nb::make_tuple(tensor)));
  }
  Payload copies;
  References references;
  flatten(clones, Use::kPublish, 0, copies, references);
  payload.fence = copies.fence;
  for (size_t i = 0; i < originals.on_gpu.size(); ++i) {
    const size_t index = originals.on_gpu[i].first;
    payload.regions[index] = copies.regions.at(i);
    payload.manifest.tensors[index].signs = copies.manifest.tensors[i].signs;
  }
  return references;
}

}  // namespace

Snapshot take_snapshot(Payload& payload, const References& originals) {
  wait_for_pinned_tensors(payload);
  Snapshot snapshot{copy_host_tensors(payload), {}, gather_gpu_parts(payload, originals)};
  snapshot.clones = clone_gpu_tensors(payload, originals);
  return snapshot;
}

void wait_for_pinned_tensors(Payload& payload) {
  if (!std::ranges::count(payload.locations, kLocationFenced)) return;
  wait_for_streams(payload);
  std::ranges::replace(payload.locations, kLocationFenced, kLocationOffered);
}

Error resized_during_call() {
  return Error(ErrorCode::kBadValue, "Another thread resized a tensor's storage during the call.");
}

}  // namespace tx
