// The methods of Engine that report its state: counters, unfinished transfers, and the reasons
// that errors give.
#include "engine/engine.h"

namespace tx {
namespace {

constexpr size_t kNamesInText = 4;        // the most tags or peers that a text lists
constexpr Duration kStillMoving = 250ms;  // after this, an error calls a transfer stalled

// Once a transfer is done, its `match` is not under the lock, so these three do not read it.

PeerPtr known_peer(const Transfer& transfer) {
  return !transfer.done && transfer.match ? transfer.match->peer : transfer.peer;
}

std::optional<std::string> known_tag(const Transfer& transfer) {
  if (transfer.kind > TransferKind::kReceive) return std::nullopt;
  if (!is_any_tag(transfer.tag)) return transfer.tag;
  if (transfer.done) return transfer.error ? std::nullopt : std::optional(transfer.matched_tag);
  return transfer.match ? std::optional<std::string>(transfer.match->tag) : std::nullopt;
}

Engine::Bytes bytes_moved(const Transfer& transfer) {
  if (transfer.done && !transfer.error) {
    return {transfer.bytes_by_route.total(), transfer.bytes_by_route.total()};
  }
  if (transfer.is_outgoing()) return {transfer.moved, transfer.message.size};
  if (transfer.done || !transfer.match) return {0, std::nullopt};
  const Incoming& message = *transfer.match;
  const uint64_t arrived = message.is_checking_ties() ? 0 : message.arrived();
  return {std::min(message.inline_size() + arrived, message.size), message.size};
}

}  // namespace

Engine::Status Engine::status() {
  Progress::Lock lock = progress_.lock();
  return {transfers_.counters,
          connections_ ? connections_->link_count() : 0,
          transfers_.unfinished().size(),
          publications_.live.size(),
          receiver_.queued_messages(),
          receiver_.queued_bytes(),
          transfers_.event_log.histories()};
}

std::vector<Engine::Pending> Engine::pending() {
  Progress::Lock lock = progress_.lock();
  const Time now = Clock::now();
  std::vector<Pending> pending;
  for (const Transfer* transfer : transfers_.unfinished()) {
    const PeerPtr peer = known_peer(*transfer);
    pending.push_back({transfer->id, transfer->kind,
                       peer ? std::optional(peer->history->name) : std::nullopt,
                       known_tag(*transfer), bytes_moved(*transfer), now - transfer->started_at,
                       waiting_for(*transfer)});
  }
  lock.unlock();
  std::ranges::sort(pending, {}, &Pending::id);
  return pending;
}

// Completes the sentence "The transfer is waiting for ...".
std::string Engine::waiting_for(const Transfer& transfer) const {
  const PeerPtr peer = known_peer(transfer);
  const std::string name = peer ? peer->history->name : "";
  if (const IncomingPtr& message = transfer.match) {
    if (transfer.cancellation && message->task) return "a read to stop, since it was cancelled";
    if (message->preparation && !message->prepared) {
      return transfer.payload.fence
                 ? "earlier work on the tensors of `into`, such as kernels on the caller's stream"
                 : "its GPU tensors to be made, and for earlier work on the caller's stream";
    }
    return message->stage == Incoming::Stage::kPlacing ? "a copy within this process"
                                                       : "the rest of its bytes from " + name;
  }
  if (peer && peer->waiting.contains(transfer.id)) {
    return transfer.why_unreachable.empty()
               ? name + " to accept a connection"
               : concat(name, " to listen (", without_full_stop(transfer.why_unreachable), ")");
  }
  if (transfer.kind == TransferKind::kReceive) return awaited_message(transfer);
  if (transfer.is_outgoing()) return transfer.link->sender.waiting_for(transfer, name);
  return name + " to answer";
}

std::string Engine::awaited_message(const Transfer& receive) const {
  const std::span<const PeerPtr> sources = receive.sources();
  for (const PeerPtr& source : sources) {
    if (source && receiver_.has_message(receive.tag, *source)) {
      return concat("an earlier receive from ", source->history->name, " to end");
    }
  }
  std::string names;
  for (const PeerPtr& source : sources.first(std::min(sources.size(), kNamesInText))) {
    names += concat(names.empty() ? "" : " or ", source ? source->history->name : "any peer");
  }
  if (sources.size() > kNamesInText) names += " or others";
  const std::string others = other_messages();
  return concat("a message with ", describe_tag(receive.tag), " from ", names,
                others.empty() ? "" : "; the messages that are waiting ", others);
}

// Describes the messages that no receive has matched, or returns "" if there are none.
std::string Engine::other_messages() const {
  std::string tags;
  for (std::string_view tag : receiver_.queued_tags(kNamesInText)) tags += concat(", ", tag);
  return tags.empty() ? "" : "have other sources or tags, such as " + tags.substr(2);
}

PeerPtr Engine::peer_of(const Transfer& transfer) {
  Progress::Lock lock = progress_.lock();
  return known_peer(transfer);
}

std::optional<std::string> Engine::tag_of(const Transfer& transfer) {
  Progress::Lock lock = progress_.lock();
  return known_tag(transfer);
}

Engine::Bytes Engine::bytes_of(const Transfer& transfer) {
  Progress::Lock lock = progress_.lock();
  return bytes_moved(transfer);
}

std::vector<Event> Engine::take_new_events() {
  Progress::Lock lock = progress_.lock();
  return transfers_.event_log.take_new_events();
}

Error Engine::in_context(const Transfer& transfer, const Error& error) {
  constexpr ErrorCode kSelfEvident[] = {ErrorCode::kMismatch,  ErrorCode::kTicketExpired,
                                        ErrorCode::kCancelled, ErrorCode::kClosed,
                                        ErrorCode::kBadValue,  ErrorCode::kBadType};
  const bool overdue_receive =
      error.code() == ErrorCode::kTimeout && transfer.kind == TransferKind::kReceive;
  if (inherited() || std::ranges::count(kSelfEvident, error.code())) return error;
  Progress::Lock lock = progress_.lock();
  if (!transfer.peer && !overdue_receive) return error;
  return Error(
      error.code(), error.what(),
      transfers_.event_log.recent_events(transfer.history(), overdue_receive, error.what()));
}

std::string Engine::why_overdue(const Transfer& transfer) {
  Progress::Lock lock = progress_.lock();
  const bool moving = transfers_.now - transfer.progressed_at < kStillMoving;
  if (const IncomingPtr& message = transfer.match) {
    return concat(bytes_moved(transfer).first, " of its ", message->size,
                  " bytes had moved, and the rest were still on their way from ",
                  message->peer->history->name, ".");
  }
  std::string why;
  if (transfer.kind == TransferKind::kReceive && (!transfer.peer || !transfer.peer->dialing)) {
    const std::string others = other_messages();
    why = moving           ? "Earlier bytes with its tag were still arriving."
          : others.empty() ? "No message is waiting."
                           : concat("The messages that are waiting ", others, ".");
  } else if (!transfer.why_unreachable.empty() && transfer.kind == TransferKind::kConnect) {
    return concat("The last attempt failed: ", without_full_stop(transfer.why_unreachable), ".");
  } else if (!transfer.link) {
    why = "The peer has not accepted a connection: it is stopped or out of reach.";
  } else if (moving) {
    why = "Bytes were still moving, so it may only need a longer timeout.";
  } else if (transfer.kind != TransferKind::kSend) {
    why = "The peer is stopped or out of reach.";
  } else {
    why =
        "The peer is stopped or out of reach, or its recv_budget is used up and it is not "
        "receiving.";
  }
  if (!transfer.is_outgoing()) return "0 bytes had moved. " + why;
  return concat(transfer.moved, " of its ", transfer.message.size, " bytes had moved. ", why);
}

}  // namespace tx
