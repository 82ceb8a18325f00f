#include "protocol/matcher.h"

namespace tx {
namespace {

template <class Map>
typename Map::mapped_type first_in(const Map& map, std::string_view tag, const Peer* peer,
                                   uint64_t from = 0) {
  auto found = map.lower_bound({peer, tag, from});
  if (found == map.end()) return nullptr;
  return get<0>(found->first) == peer && get<1>(found->first) == tag ? found->second : nullptr;
}

template <class Map>
std::vector<typename Map::mapped_type> values_of(const Map& map) {
  std::vector<typename Map::mapped_type> values;
  for (const auto& [key, value] : map) values.push_back(value);
  return values;
}

TransferPtr earlier_of(TransferPtr a, TransferPtr b) {
  return !b || (a && a->id < b->id) ? std::move(a) : std::move(b);
}

}  // namespace

// ---- Messages ----

void Matcher::add(const IncomingPtr& message) {
  message->arrival = message->turn = next_number();
  messages_.emplace(key_of(*message), message);
  add_by_age(message);
  index_first(message->tag, message->peer.get());
}

void Matcher::add_again(const IncomingPtr& message) {
  if (const IncomingPtr old_first = first(message->tag, message->peer.get())) {
    unindex(*old_first, message->tag);
  }
  messages_.emplace(key_of(*message), message);
  message->turn = message->arrival;
  add_by_age(message);
  index_first(message->tag, message->peer.get());
}

void Matcher::remove(Incoming& message) {
  unindex(message, message.tag);
  if (has_any_tag_lanes_) {
    unindex(message, kAnyTag);
    by_age_.erase(any_tag_key_of(message));
  }
  messages_.erase(key_of(message));
  index_first(message.tag, message.peer.get());
}

void Matcher::mark_matched(Incoming& message) {
  unindex(message, message.tag);
  if (!has_any_tag_lanes_) return;
  unindex(message, kAnyTag);
  if (!is_any_tag(message.receive->tag) && by_age_.erase(any_tag_key_of(message))) {
    index_first(kAnyTag, message.peer.get());
  }
}

void Matcher::requeue(const IncomingPtr& message) {
  message->turn = next_number();  // behind the other lanes, in case its sender has stalled
  add_by_age(message);
  index_first(message->tag, message->peer.get());
}

void Matcher::start_any_tag_lanes() {
  has_any_tag_lanes_ = true;
  for (const auto& [key, message] : messages_) {
    if (message->receive) continue;
    add_by_age(message);
    index_first(kAnyTag, message->peer.get());
  }
}

// The message may be older than the others of its peer, so index_first() has to follow.
void Matcher::add_by_age(const IncomingPtr& message) {
  if (!has_any_tag_lanes_ || !fits_any_tag(message->tag)) return;
  if (const IncomingPtr oldest = first(kAnyTag, message->peer.get())) unindex(*oldest, kAnyTag);
  by_age_.emplace(any_tag_key_of(*message), message);
}

// Makes the lane's first message matchable if it can be, and the peer's oldest too.
void Matcher::index_first(std::string_view tag, const Peer* peer) {
  const IncomingPtr message = first(tag, peer);
  if (message && !message->receive && (!is_any_tag(tag) || is_first(*message))) {
    matchable_.try_emplace({nullptr, is_any_tag(tag) ? kAnyTag : message->tag, message->turn},
                           message);
  }
  if (has_any_tag_lanes_ && !is_any_tag(tag)) index_first(kAnyTag, peer);
}

void Matcher::unindex(const Incoming& message, std::string_view tag) {
  matchable_.erase({nullptr, tag, message.turn});
}

bool Matcher::is_first(const Incoming& message) const {
  return first(message.tag, message.peer.get()).get() == &message;
}

// ---- Receives ----

void Matcher::add(const TransferPtr& receive) {
  for (const PeerPtr& source : receive->sources()) {
    receives_.emplace(Key{source.get(), receive->tag, receive->id}, receive);
  }
  if (!is_any_tag(receive->tag)) return;
  ++any_tag_receives_;
  if (!has_any_tag_lanes_) start_any_tag_lanes();
}

std::vector<IncomingPtr> Matcher::remove(const Transfer& receive) {
  const bool takes_any_tag = is_any_tag(receive.tag);
  any_tag_receives_ -= takes_any_tag;
  std::vector<IncomingPtr> released;
  for (const PeerPtr& source : receive.sources()) {
    receives_.erase({source.get(), receive.tag, receive.id});
    if (takes_any_tag) release_deferred(source.get(), released);
  }
  return released;
}

TransferPtr Matcher::choose_receive(const IncomingPtr& message) {
  const Peer* peer = message->peer.get();
  if (message->receive) return nullptr;
  TransferPtr earliest = earliest_receive(message->tag, peer);
  if (!earliest || (has_any_tag_lanes_ && !is_first(*message))) return nullptr;
  if (!is_any_tag(earliest->tag) || first(kAnyTag, peer) == message) return earliest;

  if (const TransferPtr later = receive_for(message->tag, peer)) {
    const Peer* source = earliest->sources().front() ? peer : nullptr;
    deferred_[{source, later->id, message->arrival}] = message;
    unindex(*message, message->tag);
  }
  return nullptr;
}

// Releases the messages whose receives are no longer behind a receive for any tag from `source`.
void Matcher::release_deferred(const Peer* source, std::vector<IncomingPtr>& released) {
  if (deferred_.empty()) return;
  const TransferPtr next = receive_naming(kAnyTag, source);
  const auto end = deferred_.lower_bound({source, next ? next->id : UINT64_MAX, 0});
  for (auto entry = deferred_.lower_bound({source, 0, 0}); entry != end;) {
    if (IncomingPtr message = deferred_.extract(entry++).mapped().lock()) {
      index_first(message->tag, message->peer.get());
      released.push_back(std::move(message));
    }
  }
}

// ---- Queries ----

IncomingPtr Matcher::first(std::string_view tag, const Peer* peer) const {
  return first_in(is_any_tag(tag) ? by_age_ : messages_, tag, peer);
}

IncomingPtr Matcher::next(const Incoming& message) const {
  return first_in(messages_, message.tag, message.peer.get(), message.arrival + 1);
}

IncomingPtr Matcher::first_from_anyone(std::string_view tag) const {
  return first_in(matchable_, tag, nullptr);
}

TransferPtr Matcher::earliest_receive(std::string_view tag, const Peer* peer) const {
  if (!has_any_tag_receives() || !fits_any_tag(tag)) return receive_for(tag, peer);
  return earlier_of(receive_for(tag, peer), receive_for(kAnyTag, peer));
}

TransferPtr Matcher::receive_for(std::string_view tag, const Peer* peer) const {
  return earlier_of(receive_naming(tag, peer), receive_naming(tag, nullptr));
}

TransferPtr Matcher::receive_naming(std::string_view tag, const Peer* peer) const {
  return first_in(receives_, tag, peer);
}

bool Matcher::has_message(std::string_view tag, const Peer* peer) const {
  if (!is_any_tag(tag) || has_any_tag_lanes_) return first(tag, peer) != nullptr;
  for (auto next = messages_.lower_bound({peer, "", 0});
       next != messages_.end() && get<0>(next->first) == peer; ++next) {
    if (fits_any_tag(next->second->tag) && !next->second->receive) return true;
  }
  return false;
}

std::vector<IncomingPtr> Matcher::messages() const { return values_of(messages_); }

std::vector<std::string_view> Matcher::tags(size_t most) const {
  std::vector<std::string_view> tags;
  for (auto next = matchable_.begin(); next != matchable_.end() && tags.size() < most;) {
    const std::string_view tag = get<1>(next->first);
    if (!is_any_tag(tag)) tags.push_back(tag);
    next = matchable_.upper_bound({nullptr, tag, last_number_});
  }
  return tags;
}

std::vector<TransferPtr> Matcher::receives() const { return values_of(receives_); }

std::vector<TransferPtr> Matcher::receives_naming(const Peer* peer) const {
  std::vector<TransferPtr> receives;
  for (auto next = receives_.lower_bound({peer, "", 0});
       next != receives_.end() && get<0>(next->first) == peer; ++next) {
    receives.push_back(next->second);
  }
  return receives;
}

}  // namespace tx
