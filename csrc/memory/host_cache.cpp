#include "memory/host_cache.h"

#include <algorithm>

#include "memory/shared_pool.h"

namespace tx {
namespace {

// An allocation that cannot have a free hook is registered whole only if the transfer's size is at
// least 1 / kWorthwhilePart of the allocation's.
constexpr size_t kWorthwhilePart = 4;

}  // namespace

const Registration* HostCache::Entry::of(const Registrar& registrar) const {
  for (const auto& [registered_by, registration] : registrations) {
    if (registered_by == &registrar) return registration.get();
  }
  return nullptr;
}

void HostCache::set_limit(size_t bytes) {
  std::lock_guard lock(mutex_);
  limit_ = bytes;
}

Allocation HostCache::range_for(const Region& region, size_t total) {
  const Allocation own = region.bounds();
  Allocation whole = pool::allocation_at(reinterpret_cast<std::byte*>(own.start));
  if (whole.size == 0) whole = shared::allocation_at(reinterpret_cast<std::byte*>(own.start));
  if (whole.size == 0) whole = region.allocation();
  const bool inside = whole.start <= own.start && own.start + own.size <= whole.start + whole.size;
  return inside && (whole.hookable || total * kWorthwhilePart >= whole.size) ? whole : own;
}

RegistrationPtr HostCache::find(const Registrar& registrar, uintptr_t address, size_t size) {
  std::unique_lock lock(mutex_);
  const auto entry = covering(address, size);
  const Registration* registration = entry && (*entry)->hook ? (*entry)->of(registrar) : nullptr;
  if (!registration) return nullptr;
  add_user(*entry);
  lock.unlock();
  return share(*entry, registration);
}

Coverage HostCache::acquire(Registrar& registrar, uintptr_t address, size_t size,
                            const Allocation& range) {
  RegistrationCounters& counters = *registrar.counters;
  std::unique_lock lock(mutex_);
  Entries::iterator entry;
  if (const auto found = covering(address, size)) {
    entry = *found;
    const bool kept_alive = range.start <= entry->start && entry->end <= range.start + range.size;
    if (!entry->hook && (!kept_alive || entry->first_user != &registrar))
      return StagingReason::kOverlap;
    const size_t growth = entry->end - entry->start - entry->counted_bytes();
    if (growth && used_bytes_ + growth > limit_) return StagingReason::kOverLimit;
    add_user(entry);
    if (growth) evict_for(0, 0);
  } else if (Coverage refusal = add(registrar, range, entry); refusal.staging) {
    return refusal;
  }
  if (const Registration* registration = entry->of(registrar)) {
    ++counters.hits;
    lock.unlock();
    return share(entry, registration);
  }

  const Allocation whole{entry->start, entry->end - entry->start, bool(entry->hook)};
  lock.unlock();
  Coverage coverage;
  const std::optional<Error> error = error_of([&] {
    if ((coverage.staging = inspect_(whole))) return;
    ++counters.misses;
    coverage.registration = registrar.add(whole.start, whole.size, kHost, entry->hook);
    std::lock_guard relock(mutex_);
    entry->registrations.emplace_back(&registrar, coverage.registration);
    counters.registered_bytes += whole.size;
  });
  if (error) counters.note_refusal(*error);
  if (!error && !coverage.staging)
    return share(entry, std::exchange(coverage, {}).registration.get());
  lock.lock();
  remove_user(entry);
  return coverage.staging.value_or(StagingReason::kRefused);
}

void HostCache::forget(const Registrar& registrar) {
  std::lock_guard lock(mutex_);
  for (auto next = by_start_.begin(); next != by_start_.end();) {
    const Entries::iterator entry = (next++)->second;
    if (!entry->of(registrar) && (entry->counted_bytes() || entry->first_user != &registrar)) {
      continue;
    }
    if (entry->users == 0 && entry->registrations.size() <= 1) {
      remove(entry);
    } else if (std::erase_if(entry->registrations,
                             [&](const auto& one) { return one.first == &registrar; })) {
      registrar.counters->registered_bytes -= entry->end - entry->start;
    }
  }
}

std::optional<HostCache::Entries::iterator> HostCache::covering(uintptr_t address,
                                                                size_t size) const {
  auto after = by_start_.upper_bound(address);
  if (after == by_start_.begin() || (--after)->second->end < address + size) return std::nullopt;
  return after->second;
}

// Adds an entry with one user and returns an empty Coverage, or returns the reason to stage.
Coverage HostCache::add(Registrar& registrar, const Allocation& range, Entries::iterator& added) {
  auto after = by_start_.lower_bound(range.start + range.size);
  if (after != by_start_.begin() && (--after)->second->end > range.start)
    return StagingReason::kOverlap;
  const bool defer_registration = registrar.rdma_devices > 1;
  if (defer_registration && !range.hookable) return StagingReason::kSeenOnce;
  if (!evict_for(defer_registration ? 0 : range.size, 1)) return StagingReason::kOverLimit;

  Entries fresh{Entry{range.start, range.start + range.size, nullptr, &registrar}};
  added = fresh.begin();
  if (range.hookable) {
    // The hook runs under the lock of storage.cpp, which the cache takes while holding its own
    // lock. So the hook leaves the work to the service thread.
    added->hook = std::make_shared<FreeHook>(
        range.start, range.size, [this, service = registrar.service](uintptr_t address) {
          error_of([&] { service->post([this, address] { on_freed(address); }); });
        });
  }
  by_start_.emplace(range.start, added);
  idle_.splice(idle_.end(), fresh);
  if (defer_registration) return StagingReason::kSeenOnce;
  add_user(added);
  return {};
}

bool HostCache::evict_for(size_t bytes, size_t entries) {
  if (used_bytes_ + bytes > limit_ || used_.size() + entries > most_entries_) return false;
  while (bytes_ + bytes > limit_ || by_start_.size() + entries > most_entries_) {
    for (const auto& [registered_by, registration] : idle_.front().registrations)
      ++registered_by->counters->evictions;
    remove(idle_.begin());
  }
  return true;
}

void HostCache::add_user(Entries::iterator entry) {
  const size_t size = entry->end - entry->start;
  bytes_ += size - entry->counted_bytes();
  if (entry->users++ > 0) return;
  used_bytes_ += size;
  used_.splice(used_.end(), idle_, entry);
}

// Returns a pointer whose last copy calls remove_user(). The caller has called add_user(). If this
// throws, the user has been removed.
RegistrationPtr HostCache::share(Entries::iterator entry, const Registration* registration) {
  return {registration, [this, entry](const Registration*) {
            std::lock_guard lock(mutex_);
            remove_user(entry);
          }};
}

void HostCache::remove_user(Entries::iterator entry) {
  if (entry->users > 1) return void(--entry->users);
  used_bytes_ -= entry->end - entry->start;
  idle_.splice(idle_.end(), used_, entry);
  if (!entry->hook || entry->freed || entry->registrations.empty()) return remove(entry);
  entry->users = 0;
}

void HostCache::on_freed(uintptr_t address) {
  std::lock_guard lock(mutex_);
  const auto found = by_start_.find(address);
  if (found == by_start_.end()) return;
  found->second->freed = true;
  if (found->second->users == 0) remove(found->second);
}

// The entry must be in `idle_`.
void HostCache::remove(Entries::iterator entry) {
  bytes_ -= entry->counted_bytes();
  for (const auto& [registered_by, registration] : entry->registrations) {
    registered_by->counters->registered_bytes -= entry->end - entry->start;
  }
  by_start_.erase(entry->start);
  idle_.erase(entry);
}

}  // namespace tx
