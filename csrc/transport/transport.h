// All that the protocol asks of a transport: register memory, connect, attach a peer's key, and
// post batches. A transport only moves bytes. Caching, staging, retries and counters are done for
// it.
//
// A method that is marked as slow runs on the transport's service thread, and so does every
// destructor. The others are called under the engine's lock: they only describe the work, which is
// then done in Request::progress() or on a thread of the transport's own. Any Error is a failure of
// that connection, and its text reaches the user.
#pragma once

#include <sys/types.h>

#include "base/bytes.h"
#include "memory/registration.h"

namespace tx {

constexpr size_t kHostBounceSize = 4 * MiB;
// A GPU fills a smaller bounce buffer sooner than a frame can say so.
constexpr size_t kGpuBounceSize = 16 * MiB, kGpuBatchSize = 1024 * MiB;

// A peer's Registration::key, ready for use.
struct RemoteKey {
  virtual ~RemoteKey() = default;
};

// Each side lies within one registration, which is null where the memory needs none.
struct Read {
  const Registration* local;
  uintptr_t to;
  const RemoteKey* remote;
  uint64_t from;
  size_t size;
};

struct Span {
  uintptr_t address;
  size_t size;
};

// How a transport gets at memory. What it cannot get at goes through a bounce buffer.
enum class Access { kNone, kDirect, kRegistered };

// One end of a connection, on which one reader gets bytes from one owner.
class Connection {
 public:
  enum class Mode {
    kRead,         // the reader needs no help, and no keys
    kReadByKey,    // the reader needs no help
    kPush,         // the reader posts a receive, and then has the owner send
    kLossyPush,    // likewise, but nothing tells the reader if the bytes are lost
    kMatchedPush,  // as kPush, one batch at a time; only disconnect() stops one
  };

  struct Transfer {
    RequestPtr ended;
    RequestPtr launched = {};  // of a matched push: from then on it needs no call of ours
  };

  virtual ~Connection() = default;

  // Slow. Null means that it cannot be done yet, and should be tried again.
  virtual std::unique_ptr<RemoteKey> attach(std::string_view /*key*/) { throw unsupported(); }
  virtual RequestPtr read(std::vector<Read>) { throw unsupported(); }
  // The two ends give the same batch number and the same sizes. `reader` is the reader's `address`.
  virtual Transfer receive(uint64_t /*batch*/, std::vector<Span>) { throw unsupported(); }
  virtual Transfer send(uint64_t /*batch*/, std::vector<Span>, std::string /*reader*/) {
    throw unsupported();
  }
  // Slow. The batches in flight fail soon, if they can. It is called once, before the destructor.
  virtual void disconnect() {}

  std::string address;  // for the other end
  Access host = Access::kRegistered, gpu = Access::kRegistered;
  size_t chunk_size = SIZE_MAX;  // the most to stage at a time, if less than a bounce buffer

  // Of the reader's end.
  Mode mode = Mode::kReadByKey;
  size_t batch_size = 64 * MiB;  // a read that is cancelled goes on for this long
  size_t batches_in_flight = 2;
  bool could_push = false;        // if its reads fail
  std::string why_gpu_is_staged;  // though the transport can register it
  std::string why_not_rdma;       // though the transport has a device

 private:
  static Error unsupported() { return Error(ErrorCode::kOther, "the route cannot do that"); }
};

struct Peering {
  // A matched push runs as a kernel that spins until its peer's does, and meanwhile a module load
  // or a free in that process may hold up its other launches. So whichever way the bytes go, the
  // process with the lower id launches first, and the other only then. Waits then form no cycle.
  static Peering between(std::string_view our_process, std::string_view their_process) {
    return {.same_process = our_process == their_process,
            .launches_first = our_process < their_process};
  }

  bool same_process;
  bool launches_first;       // this end does, in a matched push
  bool direct_copy = false;  // this process may read the peer's memory
  bool must_push = false;    // reads have failed
  bool must_read = false;    // the conformance suite tests reads alone
};

class Transport : public Registrar {
 public:
  using Registrar::Registrar;

  // Both are slow, but wait for no peer. The owner accepts, and the reader then connects.
  virtual std::unique_ptr<Connection> accept(const Peering& peer) = 0;
  virtual std::unique_ptr<Connection> connect(const Peering& peer, std::string_view address) = 0;

  // For a transport that moves any memory that it reaches, as it is.
  std::unique_ptr<Registration> register_memory(uintptr_t, size_t, int) override {
    return std::make_unique<Registration>();
  }

  int bounce_device = kHost;
  size_t bounce_size = kHostBounceSize;
  std::string device;  // the RDMA devices that it has opened, or the UUID of its GPU
  std::string why_not_rdma;
};
using TransportPtr = std::shared_ptr<Transport>;

// Slower than any device, so that a batch of this size is polled without a pause until it ends.
inline Duration device_time_for(size_t bytes) {
  return std::min<Duration>(1ns * (bytes / 8), 50ms);
}

}  // namespace tx
