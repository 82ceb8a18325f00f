// One transport's registration cache for GPU memory. Thread-safe.
//
// An entry is one of the driver's allocations. Nothing tells of its free. But its id is never given
// to another, so a stale entry can answer for nothing, and a sweep ends it soon: until then it may
// keep the memory from being used again.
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

  // As HostCache's. A coverage with neither a registration nor a reason needs acquire().
  Coverage find(uintptr_t address, size_t size);
  Coverage acquire(Registrar& registrar, uintptr_t address, size_t size, int device);
  void clear();

 private:
  struct Entry {
    Gpus::Allocation allocation;
    RegistrationPtr registration;  // it is in use while there is another reference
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
