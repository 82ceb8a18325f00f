// Transports and a GPU that delay, fail and cannot cancel. Each batch moves a piece at a time, and
// only when the test calls step(). A read goes on writing until it ends, whatever it is told.
#pragma once

#include <sanitizer/asan_interface.h>

#include "dice.h"
#include "protocol/transports.h"
#include "seams.h"

namespace tx::test {

// What the transports of all endpoints share.
class Fabric {
 public:
  // What a route is like.
  struct Traits {
    Connection::Mode mode = Connection::Mode::kReadByKey;
    Access host = Access::kRegistered, gpu = Access::kNone;
    size_t chunk_size = SIZE_MAX, batch_size = 64 * MiB, batches_in_flight = 2;
    size_t rdma_devices = 0;
    bool could_push = false, polled = false;
  };

  explicit Fabric(Dice& dice);
  ~Fabric();

  // Moves one batch on. False if none can move.
  bool step();
  bool is_registered(uintptr_t address) const;
  // For when every endpoint has closed.
  void check_empty() const;

  std::map<std::string, Traits> routes;
  size_t bounce_size = 64 * KiB;
  uint64_t failure_odds = 0;
  uint64_t slow_odds = 0;  // that a batch seldom moves, until this is set to 0
  bool has_failed = false;
  // Whether a link has ended or a reader has been slow. Only then may a lease end under a read.
  bool leases_may_expire = false;
  // If the peer is a script, its keys and addresses mean nothing, and this stands in for its bytes.
  std::function<bool(void* to, size_t size)> scripted_peer;
  // Hears of each read of an owner's memory.
  std::function<void(uintptr_t address)> on_source_read;

  HostCache host_cache;
  const RegistrationCountersPtr counters = std::make_shared<RegistrationCounters>();  // of all
  size_t live_transports = 0;

 private:
  friend class FakePlatform;
  class FakeRegistration;
  class FakeConnection;
  class FakeTransport;
  class FakeCopier;
  struct Batch;
  struct Push;

  // A step throws to fail its batch.
  enum class Step { kWaiting, kMoved, kEnded };
  std::shared_ptr<Batch> post(bool polled, std::function<Step(Batch&)> step);
  bool fails();
  void maybe_fail(const char* what);
  void copy(uintptr_t to, uintptr_t from, size_t size);
  bool covers(uint64_t registration, uintptr_t address, size_t size) const;

  Dice& dice_;
  std::vector<std::shared_ptr<Batch>> batches_;
  std::map<uint64_t, Span> registrations_;
  std::map<std::pair<std::string, uint64_t>, std::shared_ptr<Push>> pushes_;
  uint64_t last_number_ = 0;
  size_t live_connections_ = 0, live_keys_ = 0;
};

// An endpoint's process, with one GPU whose memory is the host's. Its service has no thread.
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

// A read by the kernel or a network card, which an owner cannot stop. Memory that its owner has
// taken back reads as junk.
inline void read_remotely(void* to, const void* from, size_t size) {
  const bool taken_back = __asan_region_is_poisoned(const_cast<void*>(from), size);
  taken_back ? std::memset(to, 'J', size) : std::memcpy(to, from, size);
}

bool is_mapped(const void* address, size_t size);

}  // namespace tx::test
