// One send, receive or fetch, and the ledger in which they all begin and end.
// Guarded by the engine's lock. Once `done` is set the engine's threads change nothing, and any
// thread may read it. Only its caller can then undo a receive: see Receiver::put_back().
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "protocol/address.h"
#include "protocol/event_log.h"
#include "protocol/incoming_message.h"

namespace tx {

struct Incoming;
class Link;
struct Transfer;
using TransferPtr = std::shared_ptr<Transfer>;

struct Peer {
  enum class Role {
    kMember,  // named by its address: messages go both ways
    kOwner,   // named by a ticket: we may only fetch
    kAlias,   // "host:port": stands for the member that answers there
  };

  Peer(Role role, Address address)
      : role(role), address(address), reach(address), text(address.text()) {}

  const Role role;
  const Address address;
  Address reach;  // where we dial, which an alias knows better than the peer itself
  const std::string text;
  PeerHistoryPtr history;
  Ticket ticket;  // with which an owner was last dialled

  std::vector<Link*> links;  // we send on the first; there are two if both sides dialled at once
  bool dialing = false;
  bool closed = false;  // it has said so, and so has turned down what it had not received
  std::map<uint64_t, TransferPtr> waiting;  // for the dial, by id
  std::optional<Error> lost;                // why it has no link, until the next dial
  std::shared_ptr<Peer> member;             // of an alias
  uint64_t epoch = 0;                       // of the newest link that it has sent messages on
};
using PeerPtr = std::shared_ptr<Peer>;

// The route that was chosen from one device of a peer's to one of ours.
struct RouteReport {
  int source, destination;
  std::vector<std::pair<std::string, std::string>> skipped;  // routes, and why
  bool unroutable = false;  // there is none, and the next path down may not stand in
  std::string route = {}, device = {}, peer_device = {};
  std::string why_not_rdma = {}, why_gpu_is_staged = {};
};

struct LinkReport {
  std::string why_not_shm, why_not_direct;  // each is empty if it does not apply
  std::vector<RouteReport> routes = {};     // for host memory first; none if there was no choice
};

enum class TransferKind { kSend, kReceive, kFetch, kConnect };

// What has become of a transfer, apart from its inputs.
struct TransferState {
  uint64_t id = 0;  // in posting order
  PeerPtr peer;     // null while a receive is from anyone
  bool from_anyone = false;

  Link* link = nullptr;  // of a send or a fetch, once it has one
  // Of a receive or a fetch. After success it is the result; null then means "the same as `into`".
  std::shared_ptr<Incoming> match;
  std::optional<Error> cancellation;        // what to fail with, once that is safe
  std::shared_ptr<Outputs> outputs_wanted;  // for its caller to make
  bool wrote = false;                       // `into` may have changed
  uint64_t arrival = 0;                     // of a receive's message, once it has been delivered
  uint64_t moved = 0;                       // of a send's tensor bytes
  Time progressed_at;                       // see TransferTable::follow()
  bool followed = false;

  bool detached = false;  // its caller has moved on, so its end must be reported
  bool awaited = false;   // and promptly, since an event loop awaits it
  bool in_doubt = false;  // a wait for it was given up, so it may never be collected

  std::optional<Error> error;
  BytesByRoute bytes_by_route;
};

struct Transfer : TransferState {
  explicit Transfer(TransferKind kind) : kind(kind) {}

  bool has_into() const { return !payload.manifest.nodes.empty(); }
  PeerHistory* history() const { return peer ? peer->history.get() : nullptr; }

  // Makes a send or a receive as good as new, but for its buffers.
  void clear() {
    static_cast<TransferState&>(*this) = {};
    payload.clear();
    message.clear();
    done.store(false, std::memory_order_relaxed);
    needs_caller.store(false, std::memory_order_relaxed);
  }

  const TransferKind kind;
  std::string tag;
  Payload payload;          // the value to send, or `into`
  OutgoingMessage message;  // the message to send, or the one that `into` expects
  OutputLocation where = OutputLocation::kAsSent;  // new tensors go
  std::shared_ptr<void> output_device;  // the binding's note of their device and stream, if any
  std::string head;                     // of a receive's message, if it has no `match` to hold it
  std::string request;                  // of a fetch: see selection.h
  Ticket ticket;                        // of a fetch, or a connect to an owner
  LinkReport report;                    // of a connect
  std::atomic<bool> done = false;
  std::atomic<bool> needs_caller = false;  // it is done, or wants outputs
};

struct EndpointCounters : Counters {
  uint64_t direct_bytes = 0;  // received by the direct copy
  uint64_t early_bytes = 0;   // pulled before a receive had matched them
  uint64_t refused = 0;       // connections that never completed the handshake
};

enum class Blocked { kNo, kOnReceive, kOnSend };

class TransferTable {
 public:
  void open(Transfer& transfer) {
    transfer.id = ++last_id_;
    transfer.from_anyone = !transfer.peer;
    ++pending;
    pending_sends += transfer.kind == TransferKind::kSend;
  }

  // For a receive that has ended, and is to wait for a message again.
  void reopen(Transfer& receive) {
    ++pending;
    if (receive.from_anyone) receive.peer = nullptr;
    receive.match = nullptr;
    receive.error.reset();
    receive.awaited = receive.needs_caller = receive.done = false;
  }

  void succeed(Transfer& transfer, BytesByRoute bytes_by_route, bool counted_before = false) {
    count(transfer.history(), [&](Counters& counters) {
      if (counted_before) return;
      const bool sent = transfer.kind == TransferKind::kSend;
      (sent ? counters.bytes_sent : counters.bytes_received).add(bytes_by_route);
      counters.messages_sent += sent;
      counters.messages_received += transfer.kind == TransferKind::kReceive;
      counters.fetches += transfer.kind == TransferKind::kFetch;
    });
    transfer.bytes_by_route = std::move(bytes_by_route);
    close(transfer);
  }

  void fail(Transfer& transfer, Error error) {
    set_error(transfer, std::move(error));
    close(transfer);
  }

  // Also for a receive that had succeeded.
  void set_error(Transfer& transfer, Error error) {
    transfer.error = std::move(error);
    transfer.match = nullptr;
    count(transfer.history(), [](Counters& counters) { ++counters.failures; });
  }

  // Keeps `progressed_at` at the last time when new bytes moved, of this transfer or of one ahead
  // of it in its lane. Only transfers that a thread waits for are followed, so there are few.
  void follow(Transfer& transfer) {
    if (!transfer.followed && !transfer.done) followed_.push_back(&transfer);
    transfer.followed = !transfer.done;
  }

  void unfollow(Transfer& transfer) {
    if (std::exchange(transfer.followed, false)) std::erase(followed_, &transfer);
  }

  void note_sent(const Transfer& send) {
    sent_at = now;
    for (Transfer* other : followed_) {
      if (other->kind == TransferKind::kSend && other->link == send.link && other->id >= send.id &&
          other->tag == send.tag) {
        other->progressed_at = now;
      }
    }
  }

  // A message is ahead of each receive that could take the next of its lane.
  void note_received(std::string_view tag, const Peer* peer) {
    for (Transfer* other : followed_) {
      if (other->kind == TransferKind::kReceive && !other->match && other->tag == tag &&
          (!other->peer || other->peer.get() == peer)) {
        other->progressed_at = now;
      }
    }
  }

  void served(PeerHistory* reader, const BytesByRoute& bytes_by_route) {
    count(reader, [&](Counters& counters) {
      ++counters.fetches_served;
      counters.bytes_sent.add(bytes_by_route);
    });
  }

  // With too little memory, the event is lost and nothing else.
  template <class... Parts>
  void note(PeerHistory* history, Event::Level level, const Parts&... parts) noexcept {
    try {
      if (event_log.note(history, {level, concat(parts...)})) has_unclaimed.notify_all();
    } catch (const std::bad_alloc&) {
    }
  }

  // Whether a thread is blocked, and so cannot be about to receive. A send counts over the rest.
  Blocked blocked() const {
    Blocked blocked = Blocked::kNo;
    for (const Transfer* transfer : blocked_on) {
      if (transfer->done) continue;
      if (transfer->kind == TransferKind::kSend) return Blocked::kOnSend;
      blocked = Blocked::kOnReceive;
    }
    return blocked;
  }

  // Whether a thread waits for it, or is about to.
  bool has_caller(const Transfer& transfer) const {
    return !transfer.detached || std::ranges::count(blocked_on, &transfer);
  }

  Time now;
  Time sent_at;  // when any send last made progress
  EndpointCounters counters;
  EventLog event_log;
  size_t pending = 0, pending_sends = 0, awaited = 0;
  std::vector<const Transfer*> blocked_on;  // one entry for each thread that is blocked

  // Detached transfers that have ended with nobody waiting, for the thread that tidies up.
  // The journal's news wakes it too.
  std::vector<uint64_t> unclaimed;
  bool unclaimed_urgently = false;
  std::condition_variable_any has_unclaimed;

 private:
  template <class Change>
  void count(PeerHistory* history, Change change) {
    change(counters);
    if (history) change(history->counters);
  }

  void close(Transfer& transfer) {
    --pending;
    pending_sends -= transfer.kind == TransferKind::kSend;
    awaited -= transfer.awaited;
    transfer.link = nullptr;
    unfollow(transfer);
    if (transfer.awaited || !has_caller(transfer)) {
      unclaimed.push_back(transfer.id);
      unclaimed_urgently |= transfer.awaited;
      if (transfer.awaited || unclaimed.size() == 1) has_unclaimed.notify_all();
    }
    transfer.needs_caller.store(true, std::memory_order_relaxed);
    transfer.done.store(true, std::memory_order_release);
  }

  uint64_t last_id_ = 0;
  std::vector<Transfer*> followed_;
};

}  // namespace tx
