// One transport's registration cache for GPU memory.
//
// An entry covers one whole allocation of the CUDA driver, and is keyed by the allocation's id. The
// driver does not report frees, but it never reuses an id, so a stale entry never matches a lookup.
// A periodic sweep deregisters stale entries, since their registrations may keep the freed memory
// from being reused. Thread-safe.
#pragma once

#include <unordered_map>

#include "memory/gpus.h"
#include "memory/registration.h"

namespace tx {

class GpuCache : public std::enable_shared_from_this<GpuCache> {
 public:
  GpuCache(Gpus& gpus, RegistrationCountersPtr counters, ServicePtr service)
      : gpus_(gpus), counters_(std::move(counters)), service_(std::move(service)) {}
  ~GpuCache() { clear(); }

  // Looks up the registration of these bytes, and makes no slow call. A result with neither a
  // registration nor a reason to stage is a miss, which needs acquire().
  Coverage find(uintptr_t address, size_t size);
  // Like find(), but registers the allocation on a miss. Only for the registrar's service thread.
  Coverage acquire(Registrar& registrar, uintptr_t address, size_t size, int device);
  void clear();

 private:
  struct Entry {
    Gpus::Allocation allocation;
    RegistrationPtr registration;  // in use while another reference to it exists
  };
  using Entries = std::unordered_map<uint64_t, Entry>;  // by id

  Coverage find(const Gpus::Allocation& allocation, uintptr_t end);
  Entries::iterator remove(Entries::iterator entry);
  void sweep_later();
  void sweep();

  Gpus& gpus_;
  const RegistrationCountersPtr counters_;
  const ServicePtr service_;
  std::mutex mutex_;
  Entries entries_;
  bool sweep_due_ = false;
};

}  // namespace tx
