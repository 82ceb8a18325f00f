// Tag matching: the queue of posted receives, and the queue of messages that have arrived.
//
// The messages of one peer and one tag form a lane. Only the first message of a lane can be
// matched, and it stays first until it is delivered or withdrawn. So nothing overtakes a message
// whose receive is cancelled, or a receive whose message is withdrawn.
//
// kAnyTag names one more lane of each peer, which has its messages of all tags, oldest first. A
// message leaves that lane while it is matched with a receive for its own tag, so that it does not
// delay the receives for any tag. These lanes cost time for each message, so they are kept only
// from the first receive for any tag on.
//
// Every step is O(log n). A receive from a list is added and removed once for each member.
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
  static Key any_tag_key_of(const Incoming& message) {
    return {message.peer.get(), kAnyTag, message.arrival};
  }

  void add(const IncomingPtr& message);
  // Adds a message that was put back, at the position in its lane that it had before.
  void add_again(const IncomingPtr& message);
  // Returns a number that is higher than every arrival and turn so far.
  uint64_t next_number() { return ++last_number_; }
  void remove(Incoming& message);
  // The first message of a lane has got a receive; or it has lost that receive, and needs another.
  void mark_matched(Incoming& message);
  void requeue(const IncomingPtr& message);

  void add(const TransferPtr& receive);
  // Returns the messages that were deferred for this receive, whose lanes must be matched again.
  [[nodiscard]] std::vector<IncomingPtr> remove(const Transfer& receive);
  // Returns the receive that gets the first message of a lane now, or null. If the earliest receive
  // for it takes any tag, and has to take an older message first, the message is deferred: no later
  // receive may have it until that one has been removed.
  TransferPtr choose_receive(const IncomingPtr& message);

  // Each of these six returns null if there is none.
  // The first message of a lane, whether or not it has a receive.
  IncomingPtr first(std::string_view tag, const Peer* peer) const;
  // The message that follows this one in its lane.
  IncomingPtr next(const Incoming& message) const;
  // Among the first messages of the tag's lanes that have no receive, the one that is oldest.
  IncomingPtr first_from_anyone(std::string_view tag) const;
  // The earliest receive that accepts this peer and this tag, or any tag.
  TransferPtr earliest_receive(std::string_view tag, const Peer* peer) const;
  // The earliest receive with exactly this tag that names this peer, or is from anyone.
  TransferPtr receive_for(std::string_view tag, const Peer* peer) const;
  // The earliest receive with exactly this tag and source; null stands for a receive from anyone.
  TransferPtr receive_naming(std::string_view tag, const Peer* peer) const;

  bool has_message(std::string_view tag, const Peer* peer) const;
  std::vector<IncomingPtr> messages() const;
  // A receive from a list appears once for each member.
  std::vector<TransferPtr> receives() const;
  std::vector<TransferPtr> receives_naming(const Peer* peer) const;
  // Returns up to `most` of the tags of unmatched messages, for an error's text.
  std::vector<std::string_view> tags(size_t most) const;
  size_t message_count() const { return messages_.size(); }
  size_t receive_count() const { return receives_.size(); }
  bool has_any_tag_receives() const { return any_tag_receives_ > 0; }

 private:
  bool is_first(const Incoming& message) const;
  void start_any_tag_lanes();
  void add_by_age(const IncomingPtr& message);
  void index_first(std::string_view tag, const Peer* peer);
  void unindex(const Incoming& message, std::string_view tag);
  void release_deferred(const Peer* source, std::vector<IncomingPtr>& released);

  std::map<Key, IncomingPtr> messages_;
  std::map<Key, IncomingPtr> by_age_;  // the lanes of kAnyTag
  // The first message of each lane, if it may be matched. The keys are (null, tag, turn).
  std::map<Key, IncomingPtr> matchable_;
  std::map<Key, TransferPtr> receives_;
  // The keys are the source of the receive for any tag, the id of the later receive that would get
  // the message, and the message's arrival.
  std::map<std::tuple<const Peer*, uint64_t, uint64_t>, std::weak_ptr<Incoming>> deferred_;
  bool has_any_tag_lanes_ = false;
  size_t any_tag_receives_ = 0;
  uint64_t last_number_ = 0;
};

}  // namespace tx
