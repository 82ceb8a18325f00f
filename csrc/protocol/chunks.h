// How a message's tensors cross a transport such as UCX, and the bodies of the frames for that.
//
// The frames below travel on the link, the shm or tcp connection between the two endpoints. Only
// the tensors' bytes travel on the transport. The owner is the side whose memory the tensors are
// in, and the reader is the side that receives them. The reader already has the message's Head (see
// protocol/wire.h), so it knows the size and the destination of each offered tensor, that is, each
// one that was left at the owner to be read.
//
// Setup happens once on a link for host memory, and once for each pair of GPUs:
//
//     owner                               reader
//       |<------------ Query -------------|
//       |------------- Profile ---------->|  the routes that the owner allows
//       |<------------ Open --------------|  asks for a connection on one of them
//       |------------- Opened ----------->|  the transport's address, or a refusal
//
// The reader connects to that address, and tests the connection with a trial: it reads a known
// pattern by the exchange below. Later the reader may end the connection with Close, and the owner
// with Failed. The reader also sends a Query whenever it needs to know that the owner is running.
//
// For each message the reader takes a lease on some or all of the offered tensors. A lease is the
// owner's promise to keep that memory in place and registered. Both sides treat the leased tensors
// as one stream of bytes, which the owner describes in chunks: lists of addresses, sizes and remote
// keys. The reader reads them in batches, which are the reads that it posts to the transport at
// once. Each side stages the parts that it cannot move in place through its own bounce buffers,
// independently of the other side.
//
//     owner                               reader
//       |<------------ Lease -------------|  which tensors, and on which connection
//       |------------- Key -------------->|  a remote key, before the first Chunk that needs it
//       |------------- Chunk ------------>|  where the next bytes are
//       |======== tensors' bytes ========>|  the reader reads them over the transport
//       |<------------ ChunkDone ---------|  only for a staged chunk: its bounce buffer is free
//       |<------------ Release -----------|  no read is in flight, after success or failure
//       |------------- Released --------->|  the memory stayed in place until the Release
//
// Pull, Commit and Ack then end the message, as in protocol/wire.h. A key crosses once on each
// connection, and is valid until the owner sends Revoke. There are three variations:
//
// - Pushes. If the transport cannot read remote memory, the reader posts a receive for each batch
//   and sends Push, and the owner sends the batch. With NCCL the owner may have to launch first. It
//   then answers Push with Launched, and only then does the reader post its receive.
// - Grants. If all of a message's tensors are registered already, the owner grants lease 0 without
//   being asked, on the connection that the reader used last. There is no Lease and no Released.
//   The Chunk travels with the Head and the Release with the Pull, so the message crosses the link
//   four times, as it does on shm.
// - Withdrawals. A read may be impossible to stop, so a lease lasts until its Release even if the
//   owner withdraws the offer. The bytes of a withdrawn offer are never committed.
//
// protocol/lease.h is the owner's state machine, and protocol/chunk_reader.h is the reader's. This
// file has only plain data and pure functions, which any thread may use.
#pragma once

#include <array>
#include <span>

#include "base/bytes.h"

namespace tx {

// The number of a lease that the owner grants without being asked.
constexpr uint64_t kGrantedLease = 0;
// The most descriptors in a chunk, and the most reads in a batch.
constexpr size_t kMaxChunkPieces = 4096;

using LeaseId = std::pair<uint64_t, uint64_t>;  // the offer, and a number that the reader chooses

// The routes that an endpoint allows.
struct Preferences {
  std::vector<std::string> host;  // routes for host memory, in order, with shm and tcp among them
  std::vector<std::string> gpu;   // routes between two GPUs
  // The backends that are listed only because of "auto". Such a backend is used for host memory
  // only over RDMA, unless the peer has asked for it by name.
  std::vector<std::string> automatic;
  // Whether a tensor may go from one GPU to another by a route for host memory.
  bool allows_staging = true;
  // Why this endpoint cannot use RDMA, or empty.
  std::string rdma_obstacle;

  bool allows(std::string_view name) const;
  bool allows_for_gpus(std::string_view name) const;
  bool is_automatic(std::string_view name) const;
  // The backends that come before the route `link` in `host`. By default, all of them.
  std::vector<std::string> backends(std::string_view link = "") const;
};

// The body of a Profile: what an endpoint tells its peers so that they can choose routes.
struct Profile {
  Preferences preferences;
  std::string machine;        // an id that is the same in all containers on one kernel
  std::string process;        // an id that no other process has
  std::vector<int32_t> gpus;  // the GPUs that the process uses

  std::string encode() const;
  static Profile decode(std::string_view body);
};

// The body of an Open. `process` is the reader's id, and `device` is the owner's GPU, or kHost.
struct OpenRequest {
  std::string route, process;
  int32_t device;
  bool rdma_only;

  std::string encode() const;
  static OpenRequest decode(std::string_view body);
};

// The body of an Opened: why the owner refuses, or else its transport's address and device.
struct OpenAnswer {
  std::string refusal = {}, address = {}, device = {};

  std::string encode() const;
  static OpenAnswer decode(std::string_view body);
};

// The start of a Lease's body. A bit for each offered tensor follows, set if the tensor is wanted.
// With kWhole nothing follows, and with kTrial a TrialPattern does.
struct LeaseRequest {
  enum Flag : uint64_t {
    kStageGpu = 1,  // the owner must stage its GPU tensors, even if it could register them
    kPushed = 2,    // the reader will ask for pushes
    kTrial = 4,     // the lease is on a trial's bytes, and not on an offer
    kWhole = 8,     // the lease is on all the offered tensors
  };

  uint64_t connection, flags;
};

// The reader's random seed for a trial.
using TrialPattern = std::array<uint64_t, 2>;
// Repeats the pattern until it is long enough for a transport to treat it as a large read.
std::string trial_bytes(const TrialPattern& pattern);

// The start of a Chunk's body. Its descriptors follow.
struct ChunkHeader {
  enum Flag : uint64_t {
    kStaged = 1,  // the chunk holds a bounce buffer until ChunkDone or Release
    kGrant = 2,   // the chunk is the first of a granted lease
  };

  uint64_t connection, flags;
};

// Describes bytes of the owner's memory that have one key.
struct Descriptor {
  uint64_t key;  // the serial number from a Key frame, or 0 if the memory needs no key
  uint64_t base, size;
  // If nonzero, the bytes are one whole tensor, whose layout is in the head (see sources.h).
  // Otherwise they are contiguous.
  uint64_t strided = 0;
};

std::string encode_chunk(ChunkHeader header, std::span<const Descriptor> descriptors);
std::vector<Descriptor> decode_descriptors(Reader& in);

// The start of a Push's body. The sizes of the batch's pieces follow, and then the address of the
// reader's end of the connection.
struct PushRequest {
  uint64_t batch;          // the number that both sides give the transport
  uint64_t notify_launch;  // nonzero if the reader waits for Launched
};

}  // namespace tx
