// The receiver's state for each message and for each link. receiver.h says how the stages change.
// Used under the engine's lock.
#pragma once

#include <list>
#include <set>
#include <unordered_map>

#include "base/clock.h"
#include "protocol/framer.h"
#include "protocol/receiver_tasks.h"
#include "protocol/transfer.h"

namespace tx {

struct ReceiveState;

struct Incoming : IncomingMessage {
  enum class Stage {
    kOffered,
    kCopying,
    kReading,
    kPulling,
    kComparing,
    kArrived,
    kPlacing,
    kEnded
  };

  using IncomingMessage::IncomingMessage;

  static bool is_moving(Stage stage) { return stage > Stage::kOffered && stage < Stage::kArrived; }
  // Returns how many of its offered bytes have arrived.
  uint64_t arrived() const {
    if (stage == Stage::kReading) return task ? task->moved() : read_bytes;
    if (stage == Stage::kCopying) return read_bytes + (job ? job->bytes_copied() : 0);
    return stage == Stage::kOffered ? 0 : wanted_size() - (sink ? sink->remaining() : 0);
  }
  // The bytes that the link does not carry, by route.
  BytesByTransport bytes_off_link() const {
    BytesByTransport bytes = bytes_by_transport;
    if (const uint64_t shared = shared_size()) bytes.emplace_back(kSharedRoute, shared);
    return bytes;
  }

  // Where it comes from.
  PeerPtr peer;
  LinkRoute route{};
  uint64_t id = 0;               // the offer's id in frames
  ReceiveState* link = nullptr;  // null once the offer has ended, or if there was none
  bool fetched = false;  // it is for a fetch or a write, so it bypasses the matcher and the budget
  bool sender_is_blocked = false;

  // Where it stands.
  Stage stage = Stage::kOffered;
  TransferPtr receive;  // the receive, the fetch or the served write that it is matched with
  std::optional<Error> failure;  // why it will never be complete
  bool withdrawn = false;        // the failure is the owner's Withdraw, so its receive waits on

  // The work that is under way for it.
  StoppableTaskPtr preparation;  // makes the receive's GPU tensors, and waits for its stream
  bool prepared = false;         // that task has succeeded
  StoppableTaskPtr task;         // the transports' reads while Reading; the uploads while Placing
  std::shared_ptr<Job> job;      // while Copying, Comparing or Placing
  RegionStreamPtr sink;          // where Data goes while Pulling
  Time pulled_at;                // when the last Pull was posted
  uint64_t attempt = 0;          // the number of the last Pull
  bool eager = false;            // Data of attempt 0 is coming, and is not accepted or paused yet

  // Its progress.
  BytesByTransport bytes_by_transport;
  uint64_t read_bytes = 0;                   // what transports have read in this attempt
  uint64_t reported = 0;                     // what the last Progress frame said
  std::list<Incoming*>::iterator moving_at;  // its entry in Receiver::moving_

  // For the matcher.
  uint64_t arrival = 0;   // orders it within its lane
  uint64_t turn = 0;      // orders its lane among the others, for a receive from anyone
  bool put_back = false;  // it was delivered before, to a receive that was not collected
  std::weak_ptr<Transfer> delivered_to;  // the receive that got it after it was put back

  // For the budget.
  Time arrived_at;
  Time due = kNever;    // when it may be pulled without a receive
  uint64_t charge = 0;  // the bytes that it counts for
};
using IncomingPtr = std::shared_ptr<Incoming>;

struct ReceiveState {
  Framer& framer;
  const PeerPtr peer;  // null if the peer has only a ticket, and so sends no messages
  const LinkRoute route;
  const Secret salt;                // from the handshake, for the proofs in Fetch frames
  bool reads_by_backend;            // a backend is tried first for host tensors
  pid_t process = 0;                // the peer's, for the direct copy
  std::string why_not_direct = {};  // empty if the direct copy works

  Duration round_trip = {};  // the shortest that has been seen

  std::string partial_head = {};  // the fragments of a head that is still arriving
  uint64_t partial_id = 0;
  std::unordered_map<uint64_t, IncomingPtr> offers = {};
  // The fetches and the served writes whose heads have not come yet.
  std::unordered_map<uint64_t, TransferPtr> fetches = {};
  std::function<void()> add_importer = {};               // sets `importer`
  ImporterPtr importer = {};                             // null until a transport is needed
  std::map<uint64_t, shared::SegmentPtr> segments = {};  // the peer's, by id

  // For the peer's writes.
  uint64_t last_write = 0;  // the id of the last Write frame
  size_t open_writes = 0;

  // For the budget.
  uint64_t owed = 0;     // credit that has not been returned to the sender yet
  bool starved = false;  // the sender has said that it has no credit
  size_t wants_while_not_starved = 0;
  std::set<std::string, std::less<>> wanted = {};  // the tags for which a Want stands
};

}  // namespace tx
