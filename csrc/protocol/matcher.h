// Tag matching: the queue of posted receives, and the queue of messages that have arrived.
//
// The messages of one peer and one tag form a lane. Only the first message of a lane can be
// matched, and it stays first until it is delivered or withdrawn. So nothing overtakes a message
// whose receive is cancelled, or a receive whose message is withdrawn. Every step is O(log n).
//
// No I/O and no clock. Used under the engine's lock.
#pragma once

#include <map>
#include <tuple>

#include "protocol/receiver_state.h"

namespace tx {

class Matcher {
 public:
  // A peer, a tag, and a number that rises. The tag's text belongs to the entry's value.
  using Key = std::tuple<const Peer*, std::string_view, uint64_t>;
  static Key key_of(const Incoming& message) {
    return {message.peer.get(), message.tag, message.arrival};
  }

  void add(const IncomingPtr& message);
  // Adds a message that was put back, at the position in its lane that it had before.
  void add_again(const IncomingPtr& message);
  // Returns the next arrival number. A message that takes the fast path needs one too.
  uint64_t next_arrival() { return ++last_number_; }
  void remove(Incoming& message);
  // The first message of a lane has got a receive; or it has lost that receive, and needs another.
  void mark_matched(Incoming& message);
  void requeue(const IncomingPtr& message);

  void add(const TransferPtr& receive);
  void remove(const Transfer& receive);

  // Each of these four returns null if there is none.
  // The first message of a lane, whether or not it has a receive.
  IncomingPtr first(std::string_view tag, const Peer* peer) const;
  // Among the first messages of the tag's lanes that have no receive, the one that is oldest.
  IncomingPtr first_from_anyone(std::string_view tag) const;
  // The earliest receive that accepts this lane: it names this peer, or is from anyone.
  TransferPtr receive_for(std::string_view tag, const Peer* peer) const;
  // The earliest receive whose source is exactly `peer`; null stands for a receive from anyone.
  TransferPtr receive_naming(std::string_view tag, const Peer* peer) const;

  std::vector<IncomingPtr> messages() const;
  std::vector<TransferPtr> receives() const;
  std::vector<TransferPtr> receives_naming(const Peer* peer) const;
  // Returns up to `most` of the tags of unmatched messages, for an error's text.
  std::vector<std::string_view> tags(size_t most) const;
  size_t message_count() const { return messages_.size(); }
  size_t receive_count() const { return receives_.size(); }

 private:
  void index_first(std::string_view tag, const Peer* peer);

  std::map<Key, IncomingPtr> messages_;
  // The first message of each lane, if it has no receive. The keys are (null, tag, turn).
  std::map<Key, IncomingPtr> matchable_;
  std::map<Key, TransferPtr> receives_;
  uint64_t last_number_ = 0;
};

}  // namespace tx
