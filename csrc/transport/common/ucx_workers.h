// The base of the ucx and nixl transports, which both run on UCX workers. It spreads a batch of
// reads over workers and threads, and implements pushes for where UCX has no true one-sided read.
//
// With neither an RDMA device nor process_vm_readv, UCX would emulate a read in the owner's
// process, and that code can crash the owner when a reader fails. It aborts if a reply cannot be
// sent, follows an uninitialised pointer if it drops a reply, and serves any address, freed or not.
// UCX's messages have none of these problems, so in that case the owner pushes each batch as
// messages.
//
// A subclass implements register_memory(), make_peer(), PeerEndpoints and PostedReads. Each worker
// is used under its own lock. Otherwise the thread rules are those of transport/transport.h.
#pragma once

#include <deque>
#include <map>
#include <span>

#include "base/thread.h"
#include "transport/transport.h"

namespace tx::ucx {

// The ways in which a transport can do one-sided reads, as bits: with an RDMA device, with
// process_vm_readv (cross-memory attach), or by UCX's emulation if the user has asked for that. A
// connection reads if its two ends have a method in common, and otherwise pushes.
enum ReadMethod : uint8_t { kDevice = 1, kCma = 2, kEmulation = 4 };

// Precedes each message of a push. The bytes belong at `offset` in the batch's `span`th span.
struct PushHeader {
  uint64_t batch, span, offset;
};

// Reads that have been posted to one worker. Used under that worker's lock.
class PostedReads {
 public:
  virtual ~PostedReads() = default;
  // Drives the worker for as long as it makes progress, and returns true once all the reads have
  // ended. If any has failed, it throws instead of returning true.
  virtual bool test() = 0;
};

// A connection from all of this transport's workers to one peer. post() is called under the lock of
// the worker that it names. The other methods take the locks that they need.
class PeerEndpoints {
 public:
  virtual ~PeerEndpoints() = default;
  virtual std::unique_ptr<RemoteKey> attach(std::string_view key) = 0;
  virtual std::unique_ptr<PostedReads> post(size_t worker, std::span<const Read> reads) = 0;
  // Sends a copy of the bytes as one message. A failure may be reported only by a later call.
  virtual void push(const PushHeader& header, Span bytes) = 0;
  // Does not wait for the peer. Reads in flight fail if the library can stop them, and messages
  // that have been pushed are still sent.
  virtual void close() = 0;
};

class WorkerTransport : public Transport, public std::enable_shared_from_this<WorkerTransport> {
 public:
  // Without an RDMA device a CPU core does the copying, so there may be two workers to share each
  // batch. `read_methods` is a set of ReadMethod bits, to which kDevice is added if `device_name`
  // is set.
  WorkerTransport(size_t workers, uint8_t read_methods);
  ~WorkerTransport() override;

  // Throws kBackendUnavailable in a child that was forked while a WorkerTransport was running.
  static void check_not_inherited();

  std::unique_ptr<Connection> accept(const Peering& peer) override;
  std::unique_ptr<Connection> connect(const Peering& peer, std::string_view address) override;

  virtual std::unique_ptr<PeerEndpoints> make_peer(std::string_view address) = 0;
  // Calls deliver() for each message that has arrived, and returns false if there were none. A
  // subclass with no thread of its own for that overrides this and sets `polls_for_pushes_`.
  virtual bool collect_pushes() { return false; }
  // Copies a pushed message to its destination, or drops it if no receive waits for it.
  // Thread-safe.
  void deliver(const PushHeader& header, std::string_view bytes);

  std::deque<WaiterAwareMutex> locks;  // one for each worker
  // Set while a slow call holds the workers' locks. Reads are postponed meanwhile, so that no
  // thread of the engine blocks on a lock.
  std::atomic<bool> busy = false;

 protected:
  std::string address_;  // the first worker's, which the subclass sets
  bool polls_for_pushes_ = false;

 private:
  class PushReceive;
  class WorkerConnection;

  uint8_t read_methods() const { return read_methods_ | (device_name.empty() ? 0 : kDevice); }

  const uint8_t read_methods_;
  std::mutex receives_mutex_;
  std::map<uint64_t, std::shared_ptr<PushReceive>> receives_;  // by batch
};

}  // namespace tx::ucx
