// How tensors cross a transport, and the bodies of the frames for it. protocol/wire.h has the rest.
//
// The reader takes a lease on some tensors of an offer. Both sides see them as one stream of bytes,
// and each stages the parts that it cannot move in place, whatever the other does.
//
//     owner                               reader
//       |<------------ Lease -------------|
//       |------------- Key -------------->|  once on a connection, before a Chunk names it
//       |------------- Chunk ------------>|  where the next bytes are
//       |<------------ Push --------------|  for each batch, if the reader cannot read
//       |------------- Launched --------->|  if the reader has to post its receive second
//       |<------------ ChunkDone ---------|  a staged chunk's bounce buffer is free again
//       |<------------ Release -----------|  no read is in flight, whether it went well or not
//       |------------- Released --------->|  the memory stayed in place until then
//
// Pull, Commit and Ack follow, as after a direct copy. A lease outlasts the withdrawal of its
// offer, because a read may be impossible to stop. Such bytes are never committed.
//
// A warm message needs no Lease and no Released. If all its tensors are registered already, the
// owner grants lease 0 unasked, on the connection that the reader used last. Its Chunk then travels
// with the Head and its Release with the Pull, so it takes the same four crossings as on shm.
//
// A reader chooses a connection for each pair of devices. Query and Profile tell it what the owner
// allows, and whether the owner is running. Open and Opened make a connection, and a lease on a
// known pattern tries it. Close and Failed end one. Revoke ends a key.
#pragma once

#include <array>
#include <span>

#include "base/bytes.h"

namespace tx {

constexpr uint64_t kGrantedLease = 0;
constexpr size_t kMostPieces = 4096;  // in a chunk, and in a batch

using LeaseId = std::pair<uint64_t, uint64_t>;  // the offer, and a number that the reader chooses

// What an endpoint allows.
struct Preferences {
  std::vector<std::string> host;  // routes for host memory, in order, with shm and tcp among them
  std::vector<std::string> gpu;   // routes between two GPUs
  // Those that only "auto" has asked for. Unless the peer names one for host memory, it is used
  // over RDMA or not at all.
  std::vector<std::string> automatic;
  bool stages = true;  // whether a route for host memory may join two GPUs
  std::string rdma_obstacle;

  bool allows(std::string_view name) const;
  bool allows_for_gpus(std::string_view name) const;
  bool is_automatic(std::string_view name) const;
  // The backends for host memory that it prefers to this link.
  std::vector<std::string> backends(std::string_view link = "") const;
};

struct Profile {
  Preferences preferences;
  std::string machine;  // the same in all containers on one kernel
  std::string process;
  std::vector<int32_t> gpus;  // that it uses

  std::string encode() const;
  static Profile decode(std::string_view body);
};

struct OpenRequest {
  std::string route, process;
  int32_t device;
  bool rdma_only;

  std::string encode() const;
  static OpenRequest decode(std::string_view body);
};

struct OpenAnswer {
  std::string refusal = {}, address = {}, device = {};

  std::string encode() const;
  static OpenAnswer decode(std::string_view body);
};

// The body of a Lease. A bit for each offered tensor follows, or for a trial the pattern.
struct LeaseRequest {
  enum Flag : uint64_t { kStageGpu = 1, kPushed = 2, kTrial = 4, kWhole = 8 };

  uint64_t connection, flags;
};

using Pattern = std::array<uint64_t, 2>;
// Long enough for the protocol that large reads take.
std::string trial_bytes(const Pattern& pattern);

// The start of a Chunk. Its descriptors follow.
struct ChunkHeader {
  enum Flag : uint64_t { kStaged = 1, kGrant = 2 };

  uint64_t connection, flags;
};

// Pieces of one size under one key. Piece i starts at base + stride * i or, if there are indices,
// at base + stride * indices[i].
struct Descriptor {
  uint64_t key;  // 0 for memory that needs none
  uint64_t base, size;
  int64_t stride = 0;
  uint32_t count = 1;
  std::vector<int64_t> indices = {};

  uint64_t address_of(uint32_t piece) const {
    return base + uint64_t(stride) * uint64_t(indices.empty() ? piece : indices[piece]);
  }
};

// Adds a piece, to the last descriptor if it fits there.
void append_piece(std::vector<Descriptor>& descriptors, uint64_t key, uint64_t address,
                  uint64_t size);
std::string encode_chunk(ChunkHeader header, std::span<const Descriptor> descriptors);
std::vector<Descriptor> decode_descriptors(Reader& in);

// The body of a Push. The sizes of its pieces follow, and then the reader's address.
struct PushRequest {
  uint64_t batch;
  uint64_t tell_launch;
};

}  // namespace tx
