// What `ucx` and `nixl` share, since both run on UCX's workers: reads that several threads work on,
// and pushes for where UCX cannot really read.
//
// With neither an RDMA device nor process_vm_readv, UCX would emulate a read in the owner's
// process, and that code takes the owner down with a reader that fails. It aborts if a reply cannot
// be sent, follows a pointer that it never set if it drops one, and serves any address, freed or
// not. Its messages have none of these faults, so the owner sends each batch as messages.
#pragma once

#include <deque>
#include <map>
#include <span>

#include "base/thread.h"
#include "transport/transport.h"

namespace tx::ucx {

// How a transport can read. It reads from a peer with which it shares one of these.
enum ReadMethod : uint8_t { kDevice = 1, kCma = 2, kEmulation = 4 };

// Goes with each message of a push, and says where its bytes belong.
struct PushHeader {
  uint64_t batch, span, offset;
};

// Reads that a worker has been given.
class PostedReads {
 public:
  virtual ~PostedReads() = default;
  // Drives the worker for as long as that gets anywhere. True once all have ended. If one has
  // failed, it throws in place of that.
  virtual bool test() = 0;
};

// A connection from all of our workers to one peer. Each method that names a worker is called under
// that worker's lock; the others take the locks that they need.
class Peer {
 public:
  virtual ~Peer() = default;
  virtual std::unique_ptr<RemoteKey> attach(std::string_view key) = 0;
  virtual std::unique_ptr<PostedReads> post(size_t worker, std::span<const Read> reads) = 0;
  // Sends a copy of the bytes. A failure may show only in a later call.
  virtual void push(const PushHeader& label, Span bytes) = 0;
  // Waits for no peer. The reads in flight fail if they can, and pushes go on.
  virtual void close() = 0;
};

class WorkerTransport : public Transport, public std::enable_shared_from_this<WorkerTransport> {
 public:
  // Without a device it is a core that copies, so there may be two workers to share each batch.
  WorkerTransport(size_t workers, uint8_t read_methods);
  ~WorkerTransport() override;

  // Throws kBackendUnavailable in a child that was forked while one was running.
  static void check_not_inherited();

  std::unique_ptr<Connection> accept(const Peering& peer) override;
  std::unique_ptr<Connection> connect(const Peering& peer, std::string_view address) override;

  virtual std::unique_ptr<Peer> make_peer(std::string_view address) = 0;
  // Takes in the pushes that have arrived, if no thread of its own does. False if there were none.
  virtual bool collect_pushes() { return false; }
  // Writes a message where it belongs, or drops it if no receive waits for it. Thread-safe.
  void deliver(const PushHeader& label, std::string_view bytes);

  std::deque<WaiterAwareMutex> locks;  // one for each worker
  // Set while a slow call holds those. Reads are put off, so that no thread of the engine waits.
  std::atomic<bool> busy = false;

 protected:
  std::string address_;
  bool polls_for_pushes_ = false;

 private:
  class PushReceive;
  class WorkerConnection;

  uint8_t read_methods() const { return read_methods_ | (device.empty() ? 0 : kDevice); }

  const uint8_t read_methods_;
  std::mutex receives_mutex_;
  std::map<uint64_t, std::shared_ptr<PushReceive>> receives_;  // by batch
};

}  // namespace tx::ucx
