// The reader's half of the exchange in protocol/chunks.h, for one link: holds the reader's ends of
// the connections and the owner's keys, and passes each chunk to the ChunkReader of its lease.
//
// No I/O, clock or thread. Used under the engine's lock.
#pragma once

#include "protocol/control_link.h"

namespace tx {

class ChunkReader;
class RouteSelector;

// One of the owner's remote keys. The service thread attaches it on first use.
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

  // The size of a batch that is read from another host. A read shows progress only when it ends, so
  // this size adapts to the network's speed.
  size_t paced_batch_size = kSmallestPacedBatch;

  bool closed = false;
  std::string owner_failure;
  bool matched_push_in_flight = false;
  WaitList waiters;  // tasks that wait for `answer`, or for the matched push to end
};
using ReaderEndPtr = std::shared_ptr<ReaderEnd>;

// One descriptor of a chunk, with its key looked up, that the reader has yet to read.
struct RemotePieces {
  Descriptor descriptor;
  ImportedKeyPtr key;
  bool ends_staged_chunk = false;
  const View* layout = nullptr;  // set by the reader, if the descriptor is strided
};

class Importer : public std::enable_shared_from_this<Importer> {
 public:
  // `reads_by_backend` is the link's flag, which use_link() clears.
  Importer(ControlLinkPtr link, bool& reads_by_backend);
  ~Importer();

  // `open_offers` is the number of offers open on the link, which bounds the number of grants.
  void handle(const Frame& frame, std::string_view body, size_t open_offers);
  // Releases the lease that was granted on this offer, unless it is being read.
  void decline_grant(uint64_t offer);
  // Called when the link ends. Closes all the connections.
  void on_link_closed();

  // Sends a Query, whose answer also shows that the owner is running. Returns the query's number.
  uint64_t query();
  // If the owner has not answered that query, returns false and wakes `task` at the next answer.
  bool has_answered(uint64_t query, Task& task);
  // Returns the owner's latest Profile. If none has arrived, it sends a Query unless one is
  // pending, returns null, and wakes `task` when the answer arrives.
  const Profile* owner(Task& task);

  // Sends an Open. The owner's reply is stored in the `answer` of the end that this returns.
  ReaderEndPtr open(RunningTransportPtr running, const OpenRequest& request);
  // Closes the connection, which fails the reads on it.
  void close(ReaderEnd& end);
  // Stops using backends for host tensors, and tells the owner so. They then travel on the link.
  void use_link();

  RouteSelector& routes() const { return *routes_; }

  const ControlLinkPtr link;

 private:
  friend class ChunkReader;

  // A lease that the owner has granted, and that no ChunkReader has taken yet.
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
