// The owner's side of the writes to an endpoint's publications.
//
//     writer                              owner
//       |------------- Write ------------>|  the ticket's proof, and a selection
//       |------------- Head ------------->|  and so on, as for any message (see wire.h)
//       |<------------ Written -----------|  the bytes are in place, or else why not
//
// The owner receives that message into the selected part of the publication, as it would into
// `into`. So every byte is written by the owner's own engine, which can stop: a publication is safe
// to reuse once cancel() has been called and has_writes_to() is false.
//
// The writes of one link to one publication land in order. A write that has failed may still be
// landing, so no other write to its publication starts until it has ended.
//
// No I/O, clock or thread. Used under the engine's lock.
#pragma once

#include "protocol/publications.h"
#include "protocol/receiver.h"

namespace tx {

class Writes {
 public:
  Writes(Receiver& receiver, Transports& transports, const Publications& publications)
      : receiver_(receiver), transports_(transports), publications_(publications) {}

  // Handles a Write frame. `history` is the writer's.
  void on_write(ReceiveState& link, PeerHistoryPtr history, const Frame& frame,
                std::string_view body);
  void on_link_closed(const ReceiveState& link);
  // Stops the writes to a publication that has been removed.
  void cancel(uint64_t publication);

  bool has_writes_to(uint64_t publication) const { return by_publication_.contains(publication); }
  bool empty() const { return by_publication_.empty(); }

 private:
  struct Write;

  void start_those_whose_turn_it_is(uint64_t publication);
  void finish(Write& write);

  Receiver& receiver_;
  Transports& transports_;
  const Publications& publications_;
  std::map<uint64_t, std::list<std::shared_ptr<Write>>> by_publication_;  // oldest first
};

}  // namespace tx
