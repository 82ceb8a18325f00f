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
// The writes of one writer to one publication are a lane, and land in order. If the writer has had
// to dial again, what is still on its old link has failed, and must not land on top of what
// follows. A write that has failed may still be landing, so no other lane of its publication starts
// a write until it has ended.
//
// No I/O, clock or thread. Used under the engine's lock.
#pragma once

#include "protocol/publications.h"
#include "protocol/receiver.h"

namespace tx {

// The start of a Write's body. The request follows, as in a Fetch.
struct WriteHeader {
  Secret proof;
  uint64_t writer;  // the same on every link between these two endpoints
  uint64_t epoch;   // higher on each new link
};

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

  using Lane = std::list<std::shared_ptr<Write>>;  // oldest first

  bool admit_epoch(uint64_t publication, const WriteHeader& header);
  void stop(const Write& write);
  void start_those_whose_turn_it_is(uint64_t publication);
  void finish(Write& write);

  Receiver& receiver_;
  Transports& transports_;
  const Publications& publications_;
  // Both are by publication, and then by writer.
  std::map<uint64_t, std::map<uint64_t, Lane>> by_publication_;
  std::map<uint64_t, std::map<uint64_t, uint64_t>> newest_epochs_;
};

}  // namespace tx
