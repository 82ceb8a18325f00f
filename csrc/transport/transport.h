// Transport and Connection: the interfaces to implement in order to add a way of moving tensors.
//
// There are two interfaces in this folder. shm and tcp implement Channel (channel.h), a byte stream
// that carries all the frames of a link: the authenticated connection between two endpoints. ucx,
// nixl, cuda_ipc and nccl implement Transport, and move only tensor bytes. The link is their
// out-of-band channel: the library sends their addresses, remote keys and control messages over it.
// The library also does their registration caching, staging through bounce buffers, retries and
// counters.
//
// Bytes go one way on a Connection: from the *owner*, the process whose memory the tensors are in,
// to the *reader*. The reader starts every transfer, with a one-sided read or by asking the owner
// to push. A *batch* is the reads, or the spans of a push, that are posted in one call.
//
// A minimal transport does one-sided reads, and implements these five methods. They are listed in
// the order in which a connection needs them:
//
//    side    method                        what it does
// 1. owner   Transport::accept()           Returns a Connection with its `address` set.
// 2. reader  Transport::connect()          Returns a Connection to that address.
// 3. both    Transport::register_memory()  Returns a Registration with its packed remote `key`.
// 4. reader  Connection::attach()          Unpacks one of the owner's keys.
// 5. reader  Connection::read()            Posts a batch, and returns a Request (base/request.h)
//                                          that finishes when no read is left in flight.
//
// Steps 3 to 5 repeat. Registrations and attached keys are cached, so a transfer of the same memory
// needs only step 5. register_memory() is also called before step 1, for the first bounce buffers.
// The first transfer on a connection is of a test pattern. At the end, each side calls
// Connection::disconnect(). Destructors deregister memory and release keys.
//
// A two-sided transport sets a push Mode, and implements receive() and send() instead of attach()
// and read(). cuda_ipc/transport.cpp is the shortest example of reads, and nccl/transport.cpp of
// pushes. Transports are started from python/transports.cpp.
//
// Threads: a method that is marked "Slow" may block. It runs on the transport's service thread
// (base/service.h), one call at a time, and so do the destructors of a Transport, a Connection, a
// Registration and a RemoteKey. The other methods are called under the engine's lock and must not
// block: they only record the work, which is then done in Request::progress() or on a thread of the
// transport's own.
//
// Errors: throw an Error, or finish a Request with one. That fails the connection, and the error's
// text reaches the user. If register_memory() throws for a tensor, the tensor is staged instead.
#pragma once

#include <sys/types.h>

#include "base/bytes.h"
#include "memory/registration.h"

namespace tx {

// The size of a bounce buffer in host memory.
constexpr size_t kHostBounceSize = 4 * MiB;
// The sizes of a bounce buffer and of a batch, for transports between GPUs. A GPU would fill a
// smaller bounce buffer in less time than it takes to tell the peer about it.
constexpr size_t kGpuBounceSize = 16 * MiB, kGpuBatchSize = 1024 * MiB;

// An unpacked remote key, which Connection::attach() makes from the owner's Registration::key. A
// transport subclasses it to hold its own handle.
struct RemoteKey {
  virtual ~RemoteKey() = default;
};

// One contiguous one-sided read. The source and the destination each lie within one registration.
struct Read {
  const Registration* local;  // covers the destination; null if that needs no registration
  uintptr_t to;               // the destination's address
  const RemoteKey* remote;    // covers the source; null with Mode::kRead
  uint64_t from;              // the source's virtual address in the owner's process
  size_t size;
};

// A contiguous range of local memory that a push sends from or receives into.
struct Span {
  uintptr_t address;
  size_t size;
};

// How one end of a connection accesses one kind of local memory (host or GPU).
enum class Access {
  kNone,        // not at all, so the bytes go through a bounce buffer
  kDirect,      // in place, with no registration
  kRegistered,  // in place, after register_memory()
};

// One end of a connection, on which one reader gets bytes from one owner. accept() and connect()
// set its fields before they return it.
class Connection {
 public:
  // How the bytes move. The push modes must come last.
  enum class Mode {
    // One-sided reads that need no remote keys.
    kRead,
    // One-sided reads, each with a key from attach().
    kReadByKey,
    // Two-sided: the reader calls receive(), and then asks the owner, which calls send().
    kPush,
    // Like kPush, but a receive never fails if the bytes are lost, so the library times it out.
    kLossyPush,
    // Like kPush, but the send and the receive wait for each other, as NCCL's kernels do. One batch
    // is in flight at a time, Peering::launches_first says which end posts it first, and only
    // disconnect() can stop it.
    kMatchedPush,
  };

  // One end's half of a pushed batch.
  struct PostedPush {
    // Finishes when this end's spans will not be touched again.
    RequestPtr ended;
    // Only for kMatchedPush. Finishes when this half is launched, and so will proceed with no
    // further call in this process. The end that launches second waits for that.
    RequestPtr launched = {};
  };

  virtual ~Connection() = default;

  // Slow. Unpacks one of the owner's keys, on the reader. Returns null if that cannot be done yet,
  // in which case it is called again later.
  virtual std::unique_ptr<RemoteKey> attach(std::string_view /*key*/) { throw unsupported(); }
  // Posts a batch of reads, on the reader. The registrations, keys and memory stay valid only until
  // the request finishes. So even after an error or a cancel, the request must not finish while a
  // read can still write to its destination.
  virtual RequestPtr read(std::vector<Read>) { throw unsupported(); }
  // Post the two halves of a pushed batch: receive() on the reader, and send() on the owner. Both
  // get the same batch number, and spans of the same sizes. `reader` is the `address` of the
  // reader's end.
  virtual PostedPush receive(uint64_t /*batch*/, std::vector<Span>) { throw unsupported(); }
  virtual PostedPush send(uint64_t /*batch*/, std::vector<Span>, std::string /*reader*/) {
    throw unsupported();
  }
  // Slow. Makes the batches in flight fail soon, if the transport can. It is called once, before
  // the destructor.
  virtual void disconnect() {}

  // Opaque bytes for the other end. The owner's go to connect(), and the reader's to send().
  std::string address;
  // How this end accesses its own host memory and its own GPU memory.
  Access host_access = Access::kRegistered, gpu_access = Access::kRegistered;
  // The most bytes to stage in one bounce buffer, if that should be less than the whole buffer.
  size_t chunk_size = SIZE_MAX;
  // A strided or indexed host tensor is read run by run if its runs are at least this long, and is
  // otherwise staged.
  size_t shortest_run = SIZE_MAX;

  // The remaining fields matter only at the reader's end.

  Mode mode = Mode::kReadByKey;
  // The most bytes in one batch. A posted batch may be impossible to stop, so this also bounds how
  // long a cancelled transfer goes on.
  size_t batch_size = 64 * MiB;
  // The most batches that are posted at a time.
  size_t batches_in_flight = 2;
  // Whether to connect again with Peering::must_push if the reads of the test pattern fail.
  bool can_fall_back_to_push = false;
  // If not empty, GPU tensors are staged although the transport can register them. The text tells
  // the user why.
  std::string why_gpu_is_staged;
  // Tells the user why this connection does not use the transport's RDMA device, if it does not.
  std::string why_not_rdma;

 private:
  static Error unsupported() { return Error(ErrorCode::kOther, "the route cannot do that"); }
};

// What accept() and connect() are told about the process at the other end.
struct Peering {
  // Takes the two processes' unique ids, and decides the launch order. A matched push runs as a
  // kernel that spins until the peer's kernel runs, and meanwhile a module load or a free in that
  // process may block its other launches. So whichever way the bytes go, the process with the lower
  // id launches first, and the other only afterwards. The waits then cannot form a cycle.
  static Peering between(std::string_view our_process, std::string_view their_process) {
    return {.same_process = our_process == their_process,
            .launches_first = our_process < their_process};
  }

  bool same_process;    // both ends are in this process
  bool launches_first;  // this end launches its half of a matched push first
  // The rest are set only for connect().
  bool direct_copy = false;  // process_vm_readv can read the peer's memory
  bool must_push = false;    // reads from this peer have failed, so choose a push mode
  bool must_read = false;    // choose a read mode; the conformance suite tests reads alone
};

// One running instance of a transport, which serves all the connections of one endpoint. Its base
// class (memory/registration.h) has the service thread and declares register_memory().
class Transport : public Registrar {
 public:
  using Registrar::Registrar;

  // Slow, but neither may wait for the peer. The owner calls accept(), and the reader then calls
  // connect() with the `address` of the owner's end.
  virtual std::unique_ptr<Connection> accept(const Peering& peer) = 0;
  virtual std::unique_ptr<Connection> connect(const Peering& peer, std::string_view address) = 0;

  // Slow. This default registers nothing, which suits a transport that has no Access::kRegistered.
  std::unique_ptr<Registration> register_memory(uintptr_t, size_t, int) override {
    return std::make_unique<Registration>();
  }

  int bounce_device = kHost;             // where its bounce buffers are: a GPU's ordinal, or kHost
  size_t bounce_size = kHostBounceSize;  // of each bounce buffer
  // The names of the RDMA devices that the transport has opened, or the UUID of its GPU.
  std::string device_name;
  // Tells the user why the transport has no RDMA device, if it has none.
  std::string why_not_rdma;
};
using TransportPtr = std::shared_ptr<Transport>;

// A generous estimate of how long a NIC or a GPU takes to move `bytes`. As Request::expected, it
// keeps a batch busy-polled until it ends.
inline Duration device_time_for(size_t bytes) {
  return std::min<Duration>(1ns * (bytes / 8), 50ms);
}

}  // namespace tx
