// Fake transports and a fake GPU, with injected delays and failures.
//
// A posted batch moves one piece at a time, and only when the test calls Fabric::step(). A read
// cannot be cancelled: it goes on writing to its destination until it ends. The fakes also check
// that memory is valid and registered whenever they touch it. Single-threaded.
#pragma once

#include <sanitizer/asan_interface.h>

#include "check.h"
#include "fake_syscalls.h"
#include "protocol/transports.h"
#include "random.h"

namespace tx::test {

// The state that the fake transports of all endpoints share: batches in flight, registrations, and
// the settings for injected faults.
class Fabric {
 public:
  // The properties of a fake route. Most are the fields of the same name in transport/transport.h.
  struct Traits {
    Connection::Mode mode = Connection::Mode::kReadByKey;
    Access host = Access::kRegistered, gpu = Access::kNone;
    size_t chunk_size = SIZE_MAX, shortest_run = 1, batch_size = 64 * MiB, batches_in_flight = 2;
    size_t rdma_devices = 0;
    bool can_fall_back_to_push = false, polled = false;
  };

  explicit Fabric(Random& random);
  ~Fabric();

  // Advances one randomly chosen batch by one step. Returns false if no batch advanced.
  bool step();
  bool is_registered(uintptr_t address) const;
  // Checks for leaks. Call it after every endpoint has closed.
  void check_empty() const;

  std::map<std::string, Traits> routes;
  size_t bounce_size = 64 * KiB;
  uint64_t failure_odds = 0;  // that any one operation fails
  // The odds that a batch is slow. step() nearly always skips a slow batch, until this is set to 0.
  uint64_t slow_odds = 0;
  bool has_failed = false;  // whether any failure has been injected
  // Whether a link has ended or a reader has been slow. Only then may a lease end under a read.
  bool leases_may_expire = false;
  // Set by the fuzzer, whose peer is a script with no real keys or addresses. It is called in place
  // of each copy from the peer, to fill the destination. If it returns false, the batch fails.
  std::function<bool(void* to, size_t size)> scripted_peer;
  // Called for each read of an owner's memory.
  std::function<void(uintptr_t address)> on_source_read;

  HostCache host_cache;
  // Shared by all endpoints.
  const RegistrationCountersPtr counters = std::make_shared<RegistrationCounters>();
  size_t live_transports = 0;

 private:
  friend class FakePlatform;
  class FakeRegistration;
  class FakeConnection;
  class FakeTransport;
  class FakeCopier;
  struct Batch;
  struct Push;

  // The result of one step of a batch. A step function fails its batch by throwing.
  enum class Step { kWaiting, kMoved, kEnded };
  std::shared_ptr<Batch> post(bool polled, std::function<Step(Batch&)> step);
  bool fails();
  void maybe_fail(const char* what);
  void copy(uintptr_t to, uintptr_t from, size_t size);
  bool covers(uint64_t registration, uintptr_t address, size_t size) const;

  Random& random_;
  std::vector<std::shared_ptr<Batch>> batches_;
  std::map<uint64_t, Span> registrations_;
  std::map<std::pair<std::string, uint64_t>, std::shared_ptr<Push>> pushes_;
  uint64_t last_number_ = 0;
  size_t live_connections_ = 0, live_keys_ = 0;
};

// The Platform of one test endpoint. It starts fake transports, and has one fake GPU whose memory
// is host memory. Its Service has no thread, so the test calls `service->run_one()`.
class FakePlatform final : public Platform, Gpus {
 public:
  explicit FakePlatform(Fabric& fabric) : fabric_(fabric) { counters = fabric.counters; }

  std::shared_ptr<Start> start(const TransportSpec& spec) override;
  void make_outputs(std::shared_ptr<Outputs> outputs) override {
    outputs->finish(Error(ErrorCode::kBadValue, "No library can make a GPU tensor."));
  }
  HostCache& host_cache() override { return fabric_.host_cache; }
  Gpus& gpus() override { return *this; }

  const ServicePtr service = std::make_shared<Service>();

 private:
  std::vector<int32_t> in_use() override { return {0}; }
  Gpus::Allocation allocation_at(uintptr_t) override { return {}; }
  std::unique_ptr<GpuCopier> make_copier(ServicePtr) override;
  Memory allocate(int, size_t) override { throw out_of_memory(); }
  std::shared_ptr<void> pin(int, uintptr_t, size_t) override { return nullptr; }
  void with_context(int, const std::function<void()>& work) override { work(); }

  Fabric& fabric_;
};

// Models a read by the kernel or a network card, which the owner cannot stop. If the test has
// poisoned the source, because its owner is free to reuse it, the read gets garbage.
inline void read_remotely(void* to, const void* from, size_t size) {
  const bool poisoned = __asan_region_is_poisoned(const_cast<void*>(from), size);
  poisoned ? std::memset(to, 'J', size) : std::memcpy(to, from, size);
}

bool is_mapped(const void* address, size_t size);

}  // namespace tx::test
