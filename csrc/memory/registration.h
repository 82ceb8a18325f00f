// Memory that a transport has registered, and what the caches need of that transport.
#pragma once

#include <array>

#include "base/service.h"
#include "memory/region.h"

namespace tx {

// Up to this size a copy is quicker, and malloc packs the memory in with its neighbours'.
constexpr size_t kLargestUnregistered = 64 << 10;

// Destroying it ends the registration, which is a slow call.
struct Registration {
  virtual ~Registration() = default;

  std::string key;         // what a peer needs to read it
  uint64_t serial = 0;     // names the key on the wire; never 0, and never used again
  bool transient = false;  // nothing tells of its memory's free, so it ends with its last user
};
using RegistrationPtr = std::shared_ptr<const Registration>;

// Why bytes go through a bounce buffer. docs/registration.md explains each.
enum class Staging : uint8_t {
  kSmall,
  kStrided,
  kPartlyPinned,
  kRefused,
  kOverlap,
  kOverLimit,
  kUnshareable,
  kOutOfReach,
  kSeenOnce,
  kFileMapping,
};
constexpr std::array kStagingNames = {"small",     "strided",     "partly_pinned", "refused",
                                      "overlap",   "over_limit",  "unshareable",   "out_of_reach",
                                      "seen_once", "file_mapping"};

// Either a registration that covers a range, or the reason to stage it.
struct Coverage {
  Coverage() = default;
  Coverage(RegistrationPtr registration) : registration(std::move(registration)) {}
  Coverage(Staging reason) : staging(reason) {}

  RegistrationPtr registration;
  std::optional<Staging> staging;
};

// One endpoint's, which its transports share. Thread-safe.
class RegistrationCounters {
 public:
  void note_refusal(const Error& error);
  std::string last_refusal() const;

  std::atomic<uint64_t> hits = 0, misses = 0, evictions = 0;
  std::atomic<uint64_t> registered_bytes = 0, bounce_bytes = 0;
  std::array<std::atomic<uint64_t>, kStagingNames.size()> staged_bytes{};

 private:
  mutable std::mutex mutex_;
  std::string last_refusal_;
};
using RegistrationCountersPtr = std::shared_ptr<RegistrationCounters>;

// Thread-safe.
class Registrar {
 public:
  explicit Registrar(ServicePtr service) : service(std::move(service)) {}
  virtual ~Registrar() = default;

  // Only for the service thread. `guard` keeps the memory from being freed, and is dropped after
  // the registration has ended. Host memory without one is transient.
  RegistrationPtr add(uintptr_t address, size_t size, int device, std::shared_ptr<void> guard);

  // Makes its slow calls.
  const ServicePtr service;
  // The serial numbers of the registrations that have ended.
  const std::shared_ptr<CompletionQueue> ended = std::make_shared<CompletionQueue>();
  // Memory is registered on each RDMA device. With several, that costs more than one copy.
  size_t rdma_devices = 0;
  // Replaced by those of its endpoint before it registers anything.
  RegistrationCountersPtr counters = std::make_shared<RegistrationCounters>();

  // A slow call. For GPU memory that GPU's context is current, and for host memory none is.
  virtual std::unique_ptr<Registration> register_memory(uintptr_t address, size_t size,
                                                        int device) = 0;
};

}  // namespace tx
