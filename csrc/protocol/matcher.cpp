#include "protocol/matcher.h"

namespace tx {
namespace {

template <class Map>
typename Map::mapped_type first_in(const Map& map, std::string_view tag, const Peer* peer) {
  auto found = map.lower_bound({peer, tag, 0});
  if (found == map.end()) return nullptr;
  return get<0>(found->first) == peer && get<1>(found->first) == tag ? found->second : nullptr;
}

template <class Map>
std::vector<typename Map::mapped_type> values_of(const Map& map) {
  std::vector<typename Map::mapped_type> values;
  for (const auto& [key, value] : map) values.push_back(value);
  return values;
}

}  // namespace

void Matcher::add(const IncomingPtr& message) {
  message->arrival = message->turn = next_arrival();
  messages_.emplace(key_of(*message), message);
  index_first(message->tag, message->peer.get());
}

void Matcher::add_again(const IncomingPtr& message) {
  const IncomingPtr old_first = first(message->tag, message->peer.get());
  messages_.emplace(key_of(*message), message);
  message->turn = message->arrival;
  if (old_first) mark_matched(*old_first);
  index_first(message->tag, message->peer.get());
}

void Matcher::remove(Incoming& message) {
  mark_matched(message);
  messages_.erase(key_of(message));
  index_first(message.tag, message.peer.get());
}

void Matcher::mark_matched(Incoming& message) {
  matchable_.erase({nullptr, message.tag, message.turn});
}

void Matcher::requeue(const IncomingPtr& message) {
  message->turn = ++last_number_;  // behind the other lanes, in case its sender has stalled
  index_first(message->tag, message->peer.get());
}

void Matcher::index_first(std::string_view tag, const Peer* peer) {
  IncomingPtr message = first(tag, peer);
  if (message && !message->receive)
    matchable_.try_emplace({nullptr, message->tag, message->turn}, message);
}

void Matcher::add(const TransferPtr& receive) {
  receives_.emplace(Key{receive->peer.get(), receive->tag, receive->id}, receive);
}

void Matcher::remove(const Transfer& receive) {
  receives_.erase({receive.peer.get(), receive.tag, receive.id});
}

IncomingPtr Matcher::first(std::string_view tag, const Peer* peer) const {
  return first_in(messages_, tag, peer);
}

IncomingPtr Matcher::first_from_anyone(std::string_view tag) const {
  return first_in(matchable_, tag, nullptr);
}

TransferPtr Matcher::receive_naming(std::string_view tag, const Peer* peer) const {
  return first_in(receives_, tag, peer);
}

TransferPtr Matcher::receive_for(std::string_view tag, const Peer* peer) const {
  TransferPtr named = receive_naming(tag, peer), open = receive_naming(tag, nullptr);
  return !open || (named && named->id < open->id) ? named : open;
}

std::vector<IncomingPtr> Matcher::messages() const { return values_of(messages_); }

std::vector<std::string_view> Matcher::tags(size_t most) const {
  std::vector<std::string_view> tags;
  for (auto next = matchable_.begin(); next != matchable_.end() && tags.size() < most;) {
    next = matchable_.upper_bound({nullptr, tags.emplace_back(get<1>(next->first)), last_number_});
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
