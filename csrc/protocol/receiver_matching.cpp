// The part of the Receiver that matches messages with receives.
//
// Whatever may let a receive and a message meet marks their lane as dirty, and each public method
// that does so ends with match_all(). A null peer stands for every lane of the tag.
#include "protocol/receiver.h"

namespace tx {

// Makes a receive wait again, at its place in the posting order.
void Receiver::post_again(const TransferPtr& receive) {
  for (PeerPtr& member : receive->members) {
    if (member->member && !member->dialing) member = PeerPtr(member->member);
  }
  matcher_.add(receive);
  for (const PeerPtr& source : receive->sources()) mark_dirty(receive->tag, source);
}

void Receiver::unpost(const Transfer& receive) {
  for (const IncomingPtr& message : matcher_.remove(receive)) {
    mark_dirty(message->tag, message->peer);
  }
}

// Matches a new receive from a list. The members that have messages take turns, so a backlog of
// one does not delay the others. A member that is lost comes after the messages that arrived before
// that was known, and before all later ones.
void Receiver::match_list(const TransferPtr& receive) {
  std::vector<std::pair<uint64_t, const PeerPtr*>> turns;
  std::vector<const PeerPtr*> lost;
  uint64_t oldest = UINT64_MAX;
  for (const PeerPtr& member : receive->members) {
    if (const IncomingPtr message = matcher_.first(receive->tag, member.get())) {
      turns.emplace_back(std::max(message->turn, member->served_turn), &member);
      if (!message->receive) oldest = std::min(oldest, message->arrival);
    } else if (member->lost) {
      if (member->loss_turn == 0) keep_loss(*member);
      lost.push_back(&member);
    } else {
      budget_.send_wants(receive->tag, member.get());
    }
  }
  for (const PeerPtr* member : lost) {
    turns.emplace_back((*member)->loss_turn < oldest ? 0 : UINT64_MAX, member);
  }
  std::ranges::sort(turns);
  for (auto next = turns.begin(); next != turns.end() && !receive->match && !receive->done;) {
    mark_dirty(receive->tag, *(next++)->second);
    match_all();
  }
}

void Receiver::mark_dirty(std::string_view tag, PeerPtr peer) {
  if (peer && !is_any_tag(tag) && matcher_.has_any_tag_receives())
    dirty_.emplace_back(kAnyTag, peer);
  dirty_.emplace_back(tag, std::move(peer));
}

void Receiver::match_all() {
  while (!dirty_.empty()) {
    auto [tag, peer] = std::move(dirty_.back());
    dirty_.pop_back();
    peer ? match_lane(tag, peer) : match_any_lane(tag);
    budget_.send_wants(tag, peer.get());
  }
}

// Gives the lane's first message to the earliest receive for it. If the lane is empty and its peer
// is lost, no message can come, so the receives that name that peer fail.
void Receiver::match_lane(std::string_view tag, const PeerPtr& peer) {
  if (const IncomingPtr message = matcher_.first(tag, peer.get())) return try_to_match(message);
  if (!peer->lost) return;
  while (const TransferPtr receive = matcher_.receive_naming(tag, peer.get())) {
    unpost(*receive);
    if (!receive->members.empty()) peer->loss_turn = 0;
    receive->peer = peer;
    transfers_.fail(*receive, *peer->lost);
  }
}

// Matches the lane that has waited longest, and marks the tag again for the other lanes.
void Receiver::match_any_lane(std::string_view tag) {
  const IncomingPtr message = matcher_.first_from_anyone(tag);
  if (!message || !matcher_.receive_for(tag, message->peer.get())) return;
  mark_dirty(tag, nullptr);
  try_to_match(message);
}

void Receiver::try_to_match(const IncomingPtr& message) {
  const TransferPtr receive = matcher_.choose_receive(message);
  if (!receive) return;
  unpost(*receive);
  if (!receive->members.empty()) message->peer->served_turn = matcher_.next_number();
  // Another message may now be the peer's oldest that a receive for any tag can take.
  if (matcher_.has_any_tag_receives()) mark_dirty(kAnyTag, message->peer);
  match(message, receive);
  if (message->link) pull_ahead(*message->link, message->tag);
}

void Receiver::match(const IncomingPtr& message, const TransferPtr& receive) {
  message->receive = receive;
  receive->match = message;
  matched_offers_ += message->offered_size > 0;
  if (!message->fetched) matcher_.mark_matched(*message);
  try {
    message->bind(receive->has_into() ? &receive->payload : nullptr, receive->output_location);
  } catch (const Error& error) {
    return requeue(message, error);
  }
  advance(message);
}

}  // namespace tx
