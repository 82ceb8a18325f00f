// Memory registration: what a registration is, and Registrar, the part of a transport that the
// registration caches and the bounce pool use. Thread-safe, except where a method says otherwise.
#pragma once

#include <array>

#include "base/service.h"
#include "memory/region.h"

namespace tx {

// Host memory up to this size is staged instead of registered: a copy is quicker, and malloc puts
// such allocations in the same pages as others.
constexpr size_t kLargestUnregistered = 64 << 10;

// A registered memory region. A transport subclasses it to hold its own handle. The destructor
// deregisters, which is a slow call.
struct Registration {
  virtual ~Registration() = default;

  // The packed remote key: all that a peer needs to read the memory. The transport sets it, and the
  // peer passes it to Connection::attach().
  std::string key;
  // Identifies the key on the wire. It is never 0 and never reused. Set by Registrar::add().
  uint64_t serial = 0;
  // The memory has no free hook, so the registration ends with its last user. Set by add() too.
  bool transient = false;
};
using RegistrationPtr = std::shared_ptr<const Registration>;

// Why bytes go through a bounce buffer. docs/registration.md explains each.
enum class StagingReason : uint8_t {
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
  Coverage(StagingReason reason) : staging(reason) {}

  RegistrationPtr registration;
  std::optional<StagingReason> staging;
};

// The registration statistics of one endpoint, which all of its transports share. Thread-safe.
class RegistrationCounters {
 public:
  // Records the error with which registering or pinning last failed.
  void note_refusal(const Error& error);
  std::string last_refusal() const;

  std::atomic<uint64_t> hits = 0, misses = 0, evictions = 0;
  std::atomic<uint64_t> registered_bytes = 0, bounce_bytes = 0;
  std::array<std::atomic<uint64_t>, kStagingNames.size()> staged_bytes{};  // by reason

 private:
  mutable std::mutex mutex_;
  std::string last_refusal_;
};
using RegistrationCountersPtr = std::shared_ptr<RegistrationCounters>;

// The base class of Transport, which registers memory. Thread-safe.
class Registrar {
 public:
  explicit Registrar(ServicePtr service) : service(std::move(service)) {}
  virtual ~Registrar() = default;

  // Calls register_memory(), and returns a registration that any thread may drop: it is then
  // destroyed on the service thread. `guard` keeps the memory from being freed, and is dropped
  // after the registration has ended. Host memory with no guard is transient. Only for the service
  // thread.
  RegistrationPtr add(uintptr_t address, size_t size, int device, std::shared_ptr<void> guard);

  // The thread that makes this transport's slow calls.
  const ServicePtr service;
  // The serial numbers of the registrations that have ended, whose keys are to be revoked at peers.
  const std::shared_ptr<CompletionQueue> ended = std::make_shared<CompletionQueue>();
  // The number of RDMA devices in use. Memory is registered on each, so with several devices
  // registering costs more than one copy, and host memory is staged the first time it is seen.
  size_t rdma_devices = 0;
  // Replaced by the endpoint's counters before anything is registered.
  RegistrationCountersPtr counters = std::make_shared<RegistrationCounters>();

  // Registers a range, or throws an Error, in which case the caches stage those bytes. `device` is
  // a GPU's ordinal or kHost. A slow call. For GPU memory that GPU's context is current, and for
  // host memory none is.
  virtual std::unique_ptr<Registration> register_memory(uintptr_t address, size_t size,
                                                        int device) = 0;
};

}  // namespace tx
