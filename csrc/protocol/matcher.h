// Which receive gets which message. No I/O and no clock. Used under the engine's lock.
//
// The messages of one peer and one tag form a lane. Only the first of a lane can be matched, and it
// stays first until it is delivered or withdrawn. So a message that comes back from a cancelled
// receive, or a receive whose message was withdrawn, cannot be overtaken. Every step is O(log n).
#pragma once

#include <map>
#include <tuple>

#include "protocol/incoming.h"

namespace tx {

class Matcher {
 public:
  void add(const IncomingPtr& message);
  // For one that has been here before. It takes the place in its lane that it had then.
  void add_again(const IncomingPtr& message);
  // The number that a message would get, for one that passes the mailbox by.
  uint64_t next_arrival() { return ++clock_; }
  void remove(Incoming& message);
  // The first of a lane has been taken by a receive, or given back.
  void mark_matched(Incoming& message);
  void requeue(const IncomingPtr& message);

  void add(const TransferPtr& receive);
  void remove(const Transfer& receive);

  // The first message of a lane, taken or not.
  IncomingPtr first(std::string_view tag, const Peer* peer) const;
  // Of the lanes whose first message is free, the one that has waited longest.
  IncomingPtr first_from_anyone(std::string_view tag) const;
  // The earliest receive that would take from this lane.
  TransferPtr receiver(std::string_view tag, const Peer* peer) const;
  // The earliest receive that names this source; null stands for anyone.
  TransferPtr receiver_naming(std::string_view tag, const Peer* peer) const;

  std::vector<IncomingPtr> messages() const;
  std::vector<TransferPtr> receives() const;
  // Those that name this source; null stands for anyone.
  std::vector<TransferPtr> receives_naming(const Peer* peer) const;
  // Some of the tags that messages are waiting with.
  std::vector<std::string_view> tags(size_t most) const;
  size_t message_count() const { return messages_.size(); }
  size_t receive_count() const { return receives_.size(); }

  // Peer, tag, and a number that rises. The tag's text belongs to the entry's value.
  using Key = std::tuple<const Peer*, std::string_view, uint64_t>;
  static Key key_of(const Incoming& message) {
    return {message.peer.get(), message.tag, message.arrival};
  }

 private:
  void free_first(std::string_view tag, const Peer* peer);

  std::map<Key, IncomingPtr> messages_;
  std::map<Key, IncomingPtr> free_;  // by turn, with no peer
  std::map<Key, TransferPtr> receives_;
  uint64_t clock_ = 0;
};

}  // namespace tx
