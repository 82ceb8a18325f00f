#include "memory/gpu_cache.h"

namespace tx {
namespace {

constexpr Duration kSweepInterval = 250ms;

}  // namespace

Coverage GpuCache::find(uintptr_t address, size_t size) {
  return find(gpus_.allocation_at(address), address + size);
}

Coverage GpuCache::find(const Gpus::Allocation& allocation, uintptr_t end) {
  // Memory that is mapped piece by piece (CUDA's virtual memory API) can change while its address
  // and id stay the same.
  if (!allocation.shareable || allocation.start + allocation.size < end) {
    return StagingReason::kUnshareable;
  }
  std::lock_guard lock(mutex_);
  const auto found = entries_.find(allocation.id);
  return found == entries_.end() ? nullptr : found->second.registration;
}

Coverage GpuCache::acquire(Registrar& registrar, uintptr_t address, size_t size, int device) {
  const Gpus::Allocation fresh = gpus_.allocation_at(address);
  Coverage coverage = find(fresh, address + size);
  counters_->hits += bool(coverage.registration);
  if (coverage.registration || coverage.staging) return coverage;

  std::unique_lock lock(mutex_);
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto& [stale, registration] = next->second;
    if (stale.start >= fresh.start + fresh.size || fresh.start >= stale.start + stale.size) {
      ++next;
    } else if (registration.use_count() > 1) {
      return StagingReason::kOverlap;
    } else {
      next = remove(next);
    }
  }
  lock.unlock();

  ++counters_->misses;
  const std::optional<Error> error = error_of([&] {
    // UCX exports GPU memory as a dma-buf, which before 1.22 needs a current context.
    gpus_.with_context(device, [&] {
      coverage.registration = registrar.add(fresh.start, fresh.size, device, nullptr);
    });
  });
  if (error) {
    counters_->note_refusal(*error);
    return StagingReason::kRefused;
  }
  lock.lock();
  entries_.emplace(fresh.id, Entry{fresh, coverage.registration});
  counters_->registered_bytes += fresh.size;
  sweep_later();
  return coverage;
}

void GpuCache::clear() {
  std::lock_guard lock(mutex_);
  while (!entries_.empty()) remove(entries_.begin());
}

GpuCache::Entries::iterator GpuCache::remove(Entries::iterator entry) {
  counters_->registered_bytes -= entry->second.allocation.size;
  return entries_.erase(entry);
}

void GpuCache::sweep_later() {
  if (entries_.empty() || std::exchange(sweep_due_, true)) return;
  auto sweep = [weak = weak_from_this()] {
    if (auto self = weak.lock()) self->sweep();
  };
  service_->post(sweep, Clock::now() + kSweepInterval);
}

// The driver is asked outside the lock, so that no transfer waits for a sweep.
void GpuCache::sweep() {
  std::unique_lock lock(mutex_);
  sweep_due_ = false;
  std::vector<Gpus::Allocation> freed;
  for (const auto& [id, entry] : entries_) freed.push_back(entry.allocation);
  lock.unlock();
  std::erase_if(freed,
                [&](const auto& one) { return gpus_.allocation_at(one.start).id == one.id; });
  lock.lock();
  for (const Gpus::Allocation& allocation : freed) {
    const auto found = entries_.find(allocation.id);
    if (found != entries_.end() && found->second.registration.use_count() == 1) remove(found);
  }
  sweep_later();
}

}  // namespace tx
