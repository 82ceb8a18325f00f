// Starts and stops an endpoint's transports, and holds what the leases and readers on them share:
// the scheduler, the bounce pools and the registration caches.
//
// No I/O, clock or thread. Used under the engine's lock.
#pragma once

#include <set>

#include "memory/bounce_pool.h"
#include "memory/gpu_cache.h"
#include "memory/host_cache.h"
#include "protocol/chunks.h"
#include "protocol/transfer_table.h"
#include "transport/transport.h"

namespace tx {

// The route of last resort for GPU tensors. Both sides stage them in host bounce buffers, and the
// link moves the bytes between those.
constexpr std::string_view kOverLink = "link";
constexpr std::string_view kCudaIpc = "cuda_ipc", kNccl = "nccl";

// Identifies a transport to start. An endpoint runs at most one for each spec.
struct TransportSpec {
  std::string route;
  bool rdma_only = false;
  int device = kHost;

  auto operator<=>(const TransportSpec&) const = default;
};

// What the protocol needs from the process that it runs in. python/platform.h has the real one, and
// the simulation tests have their own.
class Platform {
 public:
  struct Start : Request {
    TransportPtr transport;  // set if the request has succeeded
  };

  virtual ~Platform() = default;

  // These two must not block. The second has a receive's new GPU tensors made on another thread.
  virtual std::shared_ptr<Start> start(const TransportSpec& spec) = 0;
  virtual void make_outputs(std::shared_ptr<Outputs> outputs) = 0;

  // Called on a thread as it leaves the engine, to restore any thread state that a call changed.
  virtual void on_leaving() {}
  // Called when the endpoint has stopped, and so will start nothing more.
  virtual void on_stopped() {}

  virtual HostCache& host_cache() = 0;
  virtual Gpus& gpus() = 0;

  // The counters are per endpoint, as the Platform is, although all endpoints share the host cache.
  RegistrationCountersPtr counters = std::make_shared<RegistrationCounters>();
};

// One transport's bounce buffers and GPU streams, either for sending or for receiving. If the two
// directions shared a pool, peers that send to each other could use up their buffers on sends and
// each wait for one to receive into.
struct MemoryDomain {
  TransportPtr transport;
  std::shared_ptr<GpuCache> gpu_cache;
  std::shared_ptr<BouncePool> bounce_pool;
  std::shared_ptr<GpuCopier> gpu_copier;
};

class OwnerEnd;
class Transports;

// One transport through its life: starts it, allocates its first bounce buffers, and stops it.
class RunningTransport final : public Task {
 public:
  RunningTransport(Transports& transports, TransportSpec spec)
      : spec(std::move(spec)), transports_(transports) {}

  // Whether the transport has started or failed to. If neither, `waiter` is woken when it has.
  bool has_started_or_failed(Task& waiter);
  bool has_started_or_failed() const {
    return stage_ == Stage::kRunning || stage_ == Stage::kEnded;
  }
  const std::optional<std::string>& failure() const { return failure_; }
  Transport& transport() const { return *source.transport; }

  // Records that `end` has sent this registration's key to its reader.
  void note_key_sent(uint64_t serial, std::weak_ptr<OwnerEnd> end) { sent_.emplace(serial, end); }
  // For each registration that has ended, has the connections that sent its key send a Revoke.
  void revoke_ended_keys();

  const TransportSpec spec;
  MemoryDomain source, destination;

 private:
  friend class Transports;
  enum class Stage { kQueued, kStarting, kAllocating, kRunning, kStopping, kEnded };

  void advance() override;
  bool may_start();
  void allocate();
  void stop();

  Transports& transports_;
  Stage stage_ = Stage::kQueued;
  std::shared_ptr<Platform::Start> start_;
  RequestPtr call_;
  std::optional<std::string> failure_;
  WaitList waiters_;
  std::unordered_multimap<uint64_t, std::weak_ptr<OwnerEnd>> sent_;
  std::vector<std::shared_ptr<void>> memory_;  // peers may read it until the transport has stopped
};
using RunningTransportPtr = std::shared_ptr<RunningTransport>;

class Transports {
 public:
  Transports(Profile profile, Platform& platform, TransferTable& transfers)
      : profile(std::move(profile)), platform(platform), transfers(transfers) {}

  // Starts the transport, unless it is running already. One that has failed is started again.
  RunningTransportPtr start(const TransportSpec& spec);
  // Advances the tasks that are due. Returns false if there were none.
  bool run();

  // Keeps alive a lease whose link has ended, since a transport may still be serving its last
  // reads. The lease is woken if the endpoint closes.
  void add_lingering(std::shared_ptr<Task> lease) { lingering_.insert(std::move(lease)); }
  // Drops such a lease. If the endpoint is closing, `memory` is kept until the transports stop.
  void remove_lingering(Task& lease, std::shared_ptr<void> memory);

  // Stops the transports, unless a link has used them. They start again when they are needed.
  void stop_unused_transports();
  // Called once the endpoint's links have all ended. The transports stop when their requests have.
  void close();
  bool closing() const { return closing_; }
  bool stopped() const { return running_.empty() && scheduler.idle(); }

  const Profile profile;
  Platform& platform;
  TransferTable& transfers;
  Scheduler scheduler;
  size_t open_links = 0;  // the number of open ControlLinks

 private:
  friend class RunningTransport;

  std::map<TransportSpec, RunningTransportPtr> running_;
  std::set<std::shared_ptr<Task>> lingering_;
  bool closing_ = false;
};

}  // namespace tx
