// The registration cache for host memory. There is one for the process, and it knows no device.
// Thread-safe. It never registers or deregisters under its lock, so find() is always quick.
//
// An entry is a range of bytes that overlaps no other, with a registration for each transport that
// has needed it. It is never rounded out to pages, and never outlives its memory:
//
// - An entry for a whole allocation whose free can be put off holds a free hook on it. It stays
//   until that free, or until the limit evicts it. Whatever lies inside it is that same memory.
// - Any other entry is transient: it ends with its last user, and each user keeps all of its memory
//   alive. After dropping one, wait for a call on the transport's service.
//
// The limit counts an entry once. Each registration of it is counted for its own registrar.
#pragma once

#include <list>
#include <map>

#include "memory/registration.h"

namespace tx {

class HostCache {
 public:
  // The reason not to register a range, if there is one. It may be slow.
  using Inspect = std::function<std::optional<Staging>(const Allocation&)>;

  explicit HostCache(Inspect inspect, size_t most_entries = 1 << 16)
      : inspect_(std::move(inspect)), most_entries_(most_entries) {}

  void set_limit(size_t bytes);

  // The range to register for a contiguous region, in a transfer of `total` bytes.
  static Allocation range_for(const Region& region, size_t total);

  // A lasting registration that covers these bytes, or null. The caller counts the hit.
  // An entry is in use for as long as a result of this or of acquire() exists.
  RegistrationPtr find(const Registrar& registrar, uintptr_t address, size_t size);
  // Registers `range`, which holds these bytes, if need be. Only for the registrar's service.
  Coverage acquire(Registrar& registrar, uintptr_t address, size_t size, const Allocation& range);
  // Ends all of its registrations, none of which may be in use.
  void forget(const Registrar& registrar);

 private:
  struct Entry;
  using Entries = std::list<Entry>;

  struct Entry {
    uintptr_t start, end;
    std::shared_ptr<void> hook;   // null if it is transient
    const Registrar* first_user;  // the only one, if it is transient
    size_t users = 0;
    bool freed = false;
    std::vector<std::pair<const Registrar*, RegistrationPtr>> registrations = {};

    const Registration* of(const Registrar& registrar) const;
    // An entry with no user and no registration only remembers that its memory has been seen.
    size_t counted_bytes() const { return users || !registrations.empty() ? end - start : 0; }
  };

  std::optional<Entries::iterator> covering(uintptr_t address, size_t size) const;
  Coverage add(Registrar& registrar, const Allocation& range, Entries::iterator& added);
  bool evict_for(size_t bytes, size_t entries);
  void take(Entries::iterator entry);
  RegistrationPtr share(Entries::iterator entry, const Registration* registration);
  void release(Entries::iterator entry);
  void on_freed(uintptr_t address);
  void remove(Entries::iterator entry);

  const Inspect inspect_;
  const size_t most_entries_;
  std::mutex mutex_;
  size_t limit_ = 0, bytes_ = 0, used_bytes_ = 0;
  Entries used_, idle_;  // the least recently used of the idle ones is first
  std::map<uintptr_t, Entries::iterator> by_start_;
};

}  // namespace tx
