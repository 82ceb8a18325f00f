// An endpoint's running transports, and what their state machines share.
// No I/O, clock or thread. Used under the engine's lock.
#pragma once

#include <set>

#include "memory/bounce_pool.h"
#include "memory/gpu_cache.h"
#include "memory/host_cache.h"
#include "protocol/chunks.h"
#include "protocol/transfer.h"
#include "transport/transport.h"

namespace tx {

// The last resort for tensors on GPUs: bounce buffers in host memory, joined by the link itself.
constexpr std::string_view kOverLink = "link";
constexpr std::string_view kCudaIpc = "cuda_ipc", kNccl = "nccl";

struct TransportSpec {
  std::string route;
  bool rdma_only = false;
  int device = kHost;

  auto operator<=>(const TransportSpec&) const = default;
};

// What the protocol takes from its process. The simulation has its own.
class Platform {
 public:
  struct Start : Request {
    TransportPtr transport;  // once it has succeeded
  };

  virtual ~Platform() = default;

  // These must not block.
  virtual std::shared_ptr<Start> start(const TransportSpec& spec) = 0;
  virtual void make_outputs(std::shared_ptr<Outputs> outputs) = 0;

  // The calling thread leaves the engine, and gets back any state that a call changed.
  virtual void on_leaving() {}
  // Nothing more will be started.
  virtual void on_stopped() {}

  virtual HostCache& host_cache() = 0;
  virtual Gpus& gpus() = 0;

  // Each endpoint has a Platform of its own, though they share the cache.
  RegistrationCountersPtr counters = std::make_shared<RegistrationCounters>();
};

// One transport's bounce buffers and GPU streams, for sending or for receiving. The two are apart,
// or peers that send to each other could each wait for a buffer to receive into.
struct MemoryDomain {
  TransportPtr transport;
  std::shared_ptr<GpuCache> gpu_cache;
  std::shared_ptr<BouncePool> bounce_pool;
  std::shared_ptr<GpuCopier> gpu_copier;
};

class OwnerEnd;
class Transports;

class RunningTransport final : public Task {
 public:
  RunningTransport(Transports& transports, TransportSpec spec)
      : spec(std::move(spec)), transports_(transports) {}

  // False until it has started or failed to. The waiter is woken then.
  bool is_settled(Task& waiter);
  bool is_settled() const { return stage_ == Stage::kRunning || stage_ == Stage::kEnded; }
  const std::optional<std::string>& failure() const { return failure_; }
  Transport& transport() const { return *source.transport; }

  // The end is told when this registration ends.
  void note_key_sent(uint64_t serial, std::weak_ptr<OwnerEnd> end) { sent_.emplace(serial, end); }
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
  std::vector<std::shared_ptr<void>> memory_;  // that peers may read until it has stopped
};
using RunningTransportPtr = std::shared_ptr<RunningTransport>;

class Transports {
 public:
  Transports(Profile profile, Platform& platform, TransferTable& transfers)
      : profile(std::move(profile)), platform(platform), transfers(transfers) {}

  // Starts it, unless it runs already. One that has failed is started afresh.
  RunningTransportPtr start(const TransportSpec& spec);
  // Advances all that is due. False if nothing was.
  bool run();

  // A transport may still be serving the last reads of a link that has ended. This keeps such a
  // lease, and wakes it if the endpoint closes.
  void add_lingering(std::shared_ptr<Task> lease) { lingering_.insert(std::move(lease)); }
  void remove_lingering(Task& lease, std::shared_ptr<void> memory);

  // Stops the transports, unless a link has used them. They start again when they are needed.
  void stop_unused_transports();
  // For an endpoint whose links have all ended. The transports stop once their requests have ended.
  void close();
  bool closing() const { return closing_; }
  bool stopped() const { return running_.empty() && scheduler.idle(); }

  const Profile profile;
  Platform& platform;
  TransferTable& transfers;
  Scheduler scheduler;
  size_t users = 0;  // links

 private:
  friend class RunningTransport;

  std::map<TransportSpec, RunningTransportPtr> running_;
  std::set<std::shared_ptr<Task>> lingering_;
  bool closing_ = false;
};

}  // namespace tx
