// The reader's half of chunks.h, on one link: its connections to the owner, and the keys and chunks
// that arrive on them. No I/O, clock or thread. Used under the engine's lock.
#pragma once

#include "protocol/control_link.h"

namespace tx {

class ChunkReader;
class RouteSelector;

// One of the owner's keys. The service thread attaches it on first use.
struct ImportedKey {
  std::string bytes;
  std::shared_ptr<RemoteKey> attached = {};
  std::atomic<bool> is_attached = false;
};
using ImportedKeyPtr = std::shared_ptr<ImportedKey>;

constexpr size_t kSmallestPacedBatch = 256 * KiB;

// The reader's end of a connection.
struct ReaderEnd {
  uint64_t number = 0;
  RunningTransportPtr running;
  std::optional<OpenAnswer> answer;
  ConnectionHandle connection;
  std::unordered_map<uint64_t, ImportedKeyPtr> keys;  // by serial number

  // The bytes in a batch from another host. A read shows progress only at its end, so this follows
  // the network's speed.
  size_t paced_batch_size = kSmallestPacedBatch;

  bool closed = false;
  std::string owner_failure;
  bool matched_push_in_flight = false;
  WaitList waiters;  // for the answer, or for that push to end
};
using ReaderEndPtr = std::shared_ptr<ReaderEnd>;

// The part of a chunk that the reader has yet to ask for.
struct RemotePieces {
  Descriptor descriptor;
  ImportedKeyPtr key;
  bool ends_staged_chunk = false;
};

class Importer : public std::enable_shared_from_this<Importer> {
 public:
  // `reads_by_backend` is the link's flag, which this clears if there is no backend.
  Importer(ControlLinkPtr link, bool& reads_by_backend);
  ~Importer();

  void handle(const Frame& frame, std::string_view body, size_t open_offers);
  // Releases the lease that was granted on this offer, unless it is being read.
  void decline_grant(uint64_t offer);
  void hang_up();

  // Asks the owner for its profile, which also shows that it is running. Returns a number for
  // has_answered(), which wakes the task if it is false.
  uint64_t query();
  bool has_answered(uint64_t query, Task& task);
  // The latest answer. It asks if there has been none, and then returns null and wakes the task.
  const Profile* owner(Task& task);

  ReaderEndPtr open(RunningTransportPtr running, const OpenRequest& request);
  // Its reads fail.
  void close(ReaderEnd& end);
  // From now on the link itself carries host tensors.
  void use_link();

  RouteSelector& routes() const { return *routes_; }

  const ControlLinkPtr link;

 private:
  friend class ChunkReader;

  struct Grant {
    uint64_t connection;
    std::vector<RemotePieces> pieces = {};
  };

  void on_chunk(LeaseId id, std::string_view body, size_t open_offers);
  void on_end_frame(ReaderEnd& end, const Frame& frame, std::string_view body);

  bool* reads_by_backend_;
  const std::unique_ptr<RouteSelector> routes_;
  std::optional<Profile> owner_;
  uint64_t queries_ = 0, answers_ = 0;
  WaitList waiting_for_answers_;
  std::map<uint64_t, ReaderEndPtr> ends_;
  std::map<LeaseId, ChunkReader*> readers_;
  std::unordered_map<uint64_t, Grant> grants_;  // by offer
  uint64_t last_end_ = 0, last_lease_ = kGrantedLease;
  // Pushes may arrive on a port with no authentication, so their numbers are hard to guess.
  uint64_t last_batch_ = random_secret()[0];
};
using ImporterPtr = std::shared_ptr<Importer>;

}  // namespace tx
