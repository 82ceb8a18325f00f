// What the receiver keeps for each message, and for each link. inbox.h says how they change.
#pragma once

#include <list>
#include <set>
#include <unordered_map>

#include "base/clock.h"
#include "protocol/framer.h"
#include "protocol/reads.h"
#include "protocol/transfer.h"

namespace tx {

struct ReceiveState;

struct Incoming : IncomingMessage {
  enum class Stage { kOffered, kCopying, kReading, kPulling, kArrived, kPlacing, kEnded };

  using IncomingMessage::IncomingMessage;

  static bool is_moving(Stage stage) { return stage > Stage::kOffered && stage < Stage::kArrived; }
  // Of its offered bytes.
  uint64_t arrived() const {
    if (stage == Stage::kReading) return read ? read->moved() : read_bytes;
    if (stage == Stage::kCopying) return read_bytes + (job ? job->bytes_copied() : 0);
    return stage == Stage::kOffered ? 0 : offered_size - cursor.remaining();
  }

  PeerPtr peer;
  Route route{};
  uint64_t id = 0;
  ReceiveState* link = nullptr;  // while it is on offer
  Stage stage = Stage::kOffered;
  TransferPtr receive;
  // Why it will never be complete. A withdrawn message has its own flag: its taker goes on waiting.
  std::optional<Error> broken;
  bool withdrawn = false;

  std::shared_ptr<Job> job;      // while Copying or Placing
  StoppableTaskPtr read;         // while Reading, or uploading in Placing
  StoppableTaskPtr preparation;  // of its taker's destination
  bool prepared = false;
  BytesByBackend bytes_by_backend;  // of the backends that read it
  Cursor cursor;                    // while Pulling
  uint64_t attempt = 0;
  bool eager = false;  // attempt 0 is on its way, and is neither taken nor paused yet

  bool sender_is_blocked = false;

  uint64_t read_bytes = 0;  // by transports, in this attempt
  uint64_t reported = 0;    // the most of its offered bytes that were seen to have arrived
  std::list<Incoming*>::iterator moving_at;  // from Copying to Pulling

  bool put_back = false;  // it has been delivered before, to a receive that was not collected
  std::weak_ptr<Transfer> delivered_to;  // if it has been put back, and delivered again
  bool fetched = false;                  // if so it has no part in the mailbox or the budget
  uint64_t arrival = 0, turn = 0;
  Time arrived_at;
  Time due = kNever;  // when it may be pulled without a receive
  uint64_t charge = 0;
};
using IncomingPtr = std::shared_ptr<Incoming>;

struct ReceiveState {
  Framer& framer;
  const PeerPtr peer;  // null where the peer is only a reader of our publications
  const Route route;
  const Secret salt;
  bool reads_by_backend;  // or at least tries to
  pid_t process = 0;
  std::string why_not_direct = {};  // empty if the direct copy works

  std::string partial_head = {};
  uint64_t partial_id = 0;
  std::unordered_map<uint64_t, IncomingPtr> offers = {};
  std::unordered_map<uint64_t, TransferPtr> fetches = {};  // that have had no answer yet
  std::function<void()> add_importer = {};
  ImporterPtr importer = {};  // from when it is first needed

  uint64_t owed = 0;  // credit to return
  bool starved = false;
  size_t wants_while_not_starved = 0;
  std::set<std::string, std::less<>> wanted = {};
};

}  // namespace tx
