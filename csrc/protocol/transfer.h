// One send, receive, fetch, write, connect or probe.
//
// Used under the engine's lock. Once `done` is set, the engine's threads change nothing, and any
// thread may read the transfer. Until a receive is collected, a Python thread can still undo
// it: see Receiver::put_back() and Receiver::match_again().
#pragma once

#include <atomic>

#include "protocol/incoming_message.h"
#include "protocol/outgoing_message.h"
#include "protocol/peer.h"
#include "protocol/wire.h"

namespace tx {

struct Incoming;
struct Watch;

// For Endpoint.explain(): the route that was chosen from a device of the peer's to one of ours.
struct RouteReport {
  int source, destination;                                   // GPU ordinals, or kHost
  std::vector<std::pair<std::string, std::string>> skipped;  // each route's name, and the reason
  bool unroutable = false;  // no route works, and the settings allow no fallback
  std::string route = {}, device = {}, peer_device = {};
  std::string why_not_rdma = {}, why_gpu_is_staged = {};
};

struct LinkReport {
  std::string why_not_shm, why_not_direct;  // each is empty if it does not apply
  std::vector<RouteReport> routes = {};  // host memory first; empty if there was nothing to choose
};

// A served write is the owner's side of a peer's write (see writes.h). It is not in the table of
// transfers. The last two move nothing. A connect makes a link, and waits for an alias to start
// listening. A probe makes a link, chooses its routes and reports them.
enum class TransferKind { kSend, kReceive, kFetch, kWrite, kServedWrite, kConnect, kProbe };

// The part of a transfer that changes as it runs.
struct TransferState {
  uint64_t id = 0;  // rises in posting order
  size_t slot = 0;  // its position in TransferTable::unfinished()
  Time started_at;
  PeerPtr peer;                  // null until a receive from anyone, or from a list, has ended
  bool from_anyone = false;      // `peer` was null at the start
  std::vector<PeerPtr> members;  // of a receive from a list, in the caller's order
  Link* link = nullptr;          // the link of a send, a fetch or a write, once it has one

  // The message of a receive or a fetch. After success it holds the result, unless the receive took
  // the fast path for small messages: then it is null, and the result is `into` itself.
  std::shared_ptr<Incoming> match;
  std::optional<Error> cancellation;        // the error to fail with, once that is safe
  std::shared_ptr<Outputs> outputs_wanted;  // new GPU tensors that its caller is asked to make
  bool wrote = false;                       // `into` may have changed
  uint64_t arrival = 0;                     // Incoming::arrival of the message that was delivered
  uint64_t moved = 0;                       // the tensor bytes that a send has moved
  Time progressed_at;                       // see TransferTable::follow()
  std::optional<size_t> followed_at;        // its position among the transfers that are followed
  std::vector<Watch*> watches;              // one for each wait_any() that waits for it

  bool detached = false;  // the call that started it has returned, so its end must be reported
  bool awaited = false;   // an event loop awaits it, so its end must be reported at once
  bool collection_in_doubt = false;  // a wait for it was given up, so it may never be collected

  std::optional<Error> error;
  BytesByRoute bytes_by_route;
};

struct Transfer : TransferState {
  explicit Transfer(TransferKind kind) : kind(kind) {}

  bool has_into() const { return !payload.manifest.nodes.empty(); }
  bool is_outgoing() const { return kind == TransferKind::kSend || kind == TransferKind::kWrite; }
  // Whether closing has to deliver it.
  bool must_be_delivered() const { return is_outgoing() && !is_best_effort(tag); }
  bool moves_tensors() const { return kind < TransferKind::kConnect; }
  // The sources of a receive that is waiting. A single null stands for anyone.
  std::span<const PeerPtr> sources() const {
    return members.empty() ? std::span(&peer, 1) : std::span(members);
  }
  // Whether a receive that is waiting could take a message of this lane.
  bool accepts(std::string_view lane_tag, const Peer* sender) const {
    return (is_any_tag(tag) ? fits_any_tag(lane_tag) : tag == lane_tag) &&
           std::ranges::any_of(sources(), [&](auto& one) { return !one || one.get() == sender; });
  }
  // The tag of the message that a receive has got.
  std::string_view message_tag() const { return is_any_tag(tag) ? matched_tag : tag; }
  PeerHistory* history() const { return peer ? peer->history.get() : nullptr; }

  // Resets a send or a receive for another call. Its buffers keep their capacity.
  void clear() {
    static_cast<TransferState&>(*this) = {};
    payload.clear();
    message.clear();
    done.store(false, std::memory_order_relaxed);
    needs_caller.store(false, std::memory_order_relaxed);
  }

  const TransferKind kind;
  std::string tag;
  std::string matched_tag;  // if `tag` is kAnyTag: the tag of the message that was delivered
  Payload payload;          // the value to send, or `into`
  OutgoingMessage message;  // the message to send, or the one that would fit `into` exactly
  OutputLocation output_location = OutputLocation::kAsSent;
  std::shared_ptr<void> output_device;  // Python's record of the device and stream for new tensors
  std::string head;                     // the head that a receive got on the fast path
  std::string request;                  // what a fetch or a write selects: see selection.h
  Ticket ticket;                        // if the peer is a ticket's owner
  LinkReport report;                    // the result of a probe
  std::string why_unreachable;          // for a connect: why its last dial failed
  bool held_back = false;               // a served write waits for its turn
  std::function<void()> on_ended;       // for a served write
  std::atomic<bool> done = false;
  std::atomic<bool> needs_caller = false;  // it is done, or `outputs_wanted` is set
};

}  // namespace tx
