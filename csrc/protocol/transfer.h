// One send, receive, fetch or connect.
//
// Used under the engine's lock. Once `done` is set, the engine's threads change nothing, and any
// thread may read the transfer. Until a receive is collected, a Python thread can still undo
// it: see Receiver::put_back() and Receiver::match_again().
#pragma once

#include <atomic>

#include "protocol/incoming_message.h"
#include "protocol/outgoing_message.h"
#include "protocol/peer.h"

namespace tx {

struct Incoming;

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

// A connect moves nothing: it makes a link, chooses its routes and reports them.
enum class TransferKind { kSend, kReceive, kFetch, kConnect };

// The part of a transfer that changes as it runs.
struct TransferState {
  uint64_t id = 0;  // rises in posting order
  PeerPtr peer;     // null while a receive from anyone has no message
  bool from_anyone = false;
  Link* link = nullptr;  // the link of a send or a fetch, once it has one

  // The message of a receive or a fetch. After success it holds the result, unless the receive took
  // the fast path for small messages: then it is null, and the result is `into` itself.
  std::shared_ptr<Incoming> match;
  std::optional<Error> cancellation;        // the error to fail with, once that is safe
  std::shared_ptr<Outputs> outputs_wanted;  // new GPU tensors that its caller is asked to make
  bool wrote = false;                       // `into` may have changed
  uint64_t arrival = 0;                     // Incoming::arrival of the message that was delivered
  uint64_t moved = 0;                       // the tensor bytes that a send has moved
  Time progressed_at;                       // see TransferTable::follow()
  bool followed = false;

  bool detached = false;  // the call that started it has returned, so its end must be reported
  bool awaited = false;   // an event loop awaits it, so its end must be reported at once
  bool collection_in_doubt = false;  // a wait for it was given up, so it may never be collected

  std::optional<Error> error;
  BytesByRoute bytes_by_route;
};

struct Transfer : TransferState {
  explicit Transfer(TransferKind kind) : kind(kind) {}

  bool has_into() const { return !payload.manifest.nodes.empty(); }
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
  Payload payload;          // the value to send, or `into`
  OutgoingMessage message;  // the message to send, or the one that would fit `into` exactly
  OutputLocation output_location = OutputLocation::kAsSent;
  std::shared_ptr<void> output_device;  // Python's record of the device and stream for new tensors
  std::string head;                     // the head that a receive got on the fast path
  std::string request;                  // what a fetch selects: see selection.h
  Ticket ticket;                        // for a fetch, or a connect to a ticket's owner
  LinkReport report;                    // the result of a connect
  std::atomic<bool> done = false;
  std::atomic<bool> needs_caller = false;  // it is done, or `outputs_wanted` is set
};

}  // namespace tx
