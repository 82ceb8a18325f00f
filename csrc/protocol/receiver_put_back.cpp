// The part of the Receiver that undoes a delivery whose receive has not been collected.
#include "protocol/receiver.h"

namespace tx {

void Receiver::copy_to_blocks(Transfer& receive, const IncomingMessage::Download& download) {
  if (receive.match) return receive.match->copy_to_blocks(download);
  // It took the fast path for small messages, which keeps only the head.
  receive.match = std::make_shared<Incoming>(receive.head);
  receive.match->peer = receive.peer;
  receive.match->route = receive.bytes_by_route.route;
  receive.match->arrival = receive.arrival;
}

void Receiver::put_back(Transfer& receive, Error why) {
  restore(receive.match);
  transfers_.set_error(receive, std::move(why));
  match_all();
}

void Receiver::match_again(const TransferPtr& receive) {
  auto reopen = [this](const TransferPtr& ended) {
    if (ended->match) restore(ended->match);
    if (ended->cancellation) return transfers_.set_error(*ended, *ended->cancellation);
    transfers_.reopen(*ended);
    post_again(ended);
  };
  // The overtaken message may have gone to a later receive by now, which must give it up too.
  const IncomingPtr overtaken = first_overtaken(*receive);
  if (const TransferPtr later = overtaken ? overtaken->delivered_to.lock() : nullptr) {
    overtaken->copy_to_blocks(nullptr);  // all of it is in blocks already
    reopen(later);
  }
  reopen(receive);
  match_all();
}

void Receiver::collect(const Transfer& receive) {
  if (receive.match) forget_put_back(*receive.match);
}

void Receiver::restore(const IncomingPtr& message) {
  put_back_.emplace(Matcher::key_of(*message), message);
  if (fits_any_tag(message->tag)) put_back_.emplace(Matcher::any_tag_key_of(*message), message);
  has_put_back_ = message->put_back = true;
  message->delivered_to.reset();
  set_stage(*message, Stage::kArrived);
  matcher_.add_again(message);
  budget_.charge(*message, true);
  mark_dirty(message->tag, message->peer);
}

void Receiver::forget_put_back(const Incoming& message) {
  put_back_.erase(Matcher::any_tag_key_of(message));
  put_back_.erase(Matcher::key_of(message));
  has_put_back_ = !put_back_.empty();
}

// Returns a message that was put back ahead of the receive's own, and that no earlier receive has
// matched; or null. A receive that failed because its peer was lost comes after every message.
IncomingPtr Receiver::first_overtaken(const Transfer& receive) const {
  if (receive.error && receive.error->code() != ErrorCode::kPeerLost) return nullptr;
  const IncomingPtr overtaken = first_overtaken(receive, receive.tag);
  if (overtaken || !is_any_tag(receive.tag) || receive.error) return overtaken;
  return first_overtaken(receive, receive.matched_tag);
}

IncomingPtr Receiver::first_overtaken(const Transfer& receive, std::string_view lane_tag) const {
  const Matcher::Key own{receive.peer.get(), lane_tag,
                         receive.error ? UINT64_MAX : receive.arrival};
  for (auto next = put_back_.lower_bound({receive.peer.get(), lane_tag, 0});
       next != put_back_.end() && next->first < own; ++next) {
    const IncomingPtr& message = next->second;
    const TransferPtr other = message->receive ? message->receive : message->delivered_to.lock();
    // A message is not in the lane of kAnyTag while it is matched with a receive for its own tag.
    if (is_any_tag(lane_tag) && message->receive && !is_any_tag(other->tag)) continue;
    if (!other || other->id > receive.id) return message;
  }
  return nullptr;
}

}  // namespace tx
