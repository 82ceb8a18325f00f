// The registration cache for host memory. One cache serves all transports of the process.
//
// An entry is a range of bytes that overlaps no other entry, with a registration for each transport
// that has needed it. An entry is never rounded out to pages, and never outlives its memory. There
// are two kinds:
//
// - A lasting entry covers a whole allocation whose free can be deferred, and holds a FreeHook on
//   it. The entry stays until that free, or until it is evicted to keep within the limit. Meanwhile
//   the addresses cannot be reused, so any range inside the entry is a valid hit.
// - Any other entry is transient: it ends with its last user, and each user must keep all of the
//   entry's memory alive. Deregistering is asynchronous, so after dropping a transient
//   registration, wait for a call on the transport's service thread before letting the memory be
//   freed.
//
// The limit counts an entry's bytes once. Each registration is also counted in its own registrar's
// counters.
//
// Thread-safe. The cache never registers or deregisters under its lock, so find() is always quick.
#pragma once

#include <list>
#include <map>

#include "memory/registration.h"

namespace tx {

class HostCache {
 public:
  // Returns the reason to stage a range instead of registering it, if there is one. It may be slow.
  using Inspect = std::function<std::optional<StagingReason>(const Allocation&)>;

  explicit HostCache(Inspect inspect, size_t most_entries = 1 << 16)
      : inspect_(std::move(inspect)), most_entries_(most_entries) {}

  void set_limit(size_t bytes);

  // The range to register for a region, in a transfer of `total` bytes: the region's whole
  // allocation if that is worthwhile, or else only the region's bounds.
  static Allocation range_for(const Region& region, size_t total);

  // Returns a lasting registration that covers these bytes, or null. The caller counts the hit. An
  // entry is in use, and cannot be evicted, while a result of find() or acquire() refers to it.
  RegistrationPtr find(const Registrar& registrar, uintptr_t address, size_t size);
  // Returns a registration that covers these bytes, or the reason to stage them. On a miss it
  // registers `range`, which contains the bytes. Only for the registrar's service thread.
  Coverage acquire(Registrar& registrar, uintptr_t address, size_t size, const Allocation& range);
  // Ends all of the registrar's registrations, none of which may be in use.
  void forget(const Registrar& registrar);

 private:
  struct Entry;
  using Entries = std::list<Entry>;

  struct Entry {
    uintptr_t start, end;
    std::shared_ptr<void> hook;   // the FreeHook; null if the entry is transient
    const Registrar* first_user;  // a transient entry serves no other registrar
    size_t users = 0;
    bool freed = false;
    std::vector<std::pair<const Registrar*, RegistrationPtr>> registrations = {};

    const Registration* of(const Registrar& registrar) const;
    // The bytes that count against the limit. An entry with no user and no registration counts
    // none: it only records that its memory has been seen once (see StagingReason::kSeenOnce).
    size_t counted_bytes() const { return users || !registrations.empty() ? end - start : 0; }
  };

  std::optional<Entries::iterator> covering(uintptr_t address, size_t size) const;
  Coverage add(Registrar& registrar, const Allocation& range, Entries::iterator& added);
  bool evict_for(size_t bytes, size_t entries);
  void add_user(Entries::iterator entry);
  RegistrationPtr share(Entries::iterator entry, const Registration* registration);
  void remove_user(Entries::iterator entry);
  void on_freed(uintptr_t address);
  void remove(Entries::iterator entry);

  const Inspect inspect_;
  const size_t most_entries_;
  std::mutex mutex_;
  size_t limit_ = 0, bytes_ = 0, used_bytes_ = 0;
  Entries used_, idle_;  // `idle_` has the least recently used entry first
  std::map<uintptr_t, Entries::iterator> by_start_;
};

}  // namespace tx
