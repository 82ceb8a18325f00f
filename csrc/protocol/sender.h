// The owner's half of the protocol, on one link. See wire.h for the frames.
//
//   stage        event                         next
//   Queued       there is credit, or a Want    Announcing
//   Announcing   the head is written           Offered; Streaming if eager; the end if all inline
//   Offered      Pull                          Streaming
//   Streaming    the last Data is written      Lent, if it was; else Committed
//   Lent         Pull                          Streaming
//   Committed    Ack                           the end
//   any after Offered: Pause                   Offered
//
// Until Committed an offer can be withdrawn at once. After it, the receiver decides.
// No I/O and no clock. Used under the engine's lock.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <unordered_map>

#include "protocol/exporter.h"
#include "protocol/framer.h"
#include "protocol/transfer.h"

namespace tx {

struct Publications {
  // A key is derived, not stored, so that a ticket still proves itself once it has expired.
  Secret key_of(uint64_t publication) const { return derive(master_key, bytes_of(publication)); }

  const Secret master_key = random_secret();
  Withdrawal why_gone() const { return closed ? Withdrawal::kClosed : Withdrawal::kReleased; }

  uint64_t last_id = 0;
  bool closed = false;  // with their endpoint
  std::unordered_map<uint64_t, Payload> live;
};

class Sender {
 public:
  Sender(Framer& framer, TransferTable& transfers, const Publications& publications, Route route,
         const Secret& salt)
      : framer_(framer),
        transfers_(transfers),
        publications_(publications),
        route_(route),
        salt_(salt) {}

  void send(const TransferPtr& transfer);
  void cancel(const Transfer& transfer);
  void withdraw(uint64_t publication);
  void fail_all(const Error& error);

  // Null unless the offer stands and waits for its Pull.
  const OutgoingMessage* offer(uint64_t id) const;
  // Streams bytes that are no offer's, and then finishes the request. Throws if the id is in use.
  void push(uint64_t id, std::vector<Region> regions, RequestPtr request);
  // The push stops touching its regions.
  void cancel_push(uint64_t id);

  void handle(const Frame& frame, std::string_view body);
  // Writes a bounded amount. False if it wrote nothing.
  bool write();
  bool has_output() const { return framer_.has_output() || current_ || dirty_; }

  // Set when the link first carries a message, and higher than that of any link before it.
  uint64_t epoch = 0;
  bool read_by_backend = false;        // or the receiver may try that, so no head is eager
  std::shared_ptr<Exporter> exporter;  // from when it is first needed
  PeerHistory* history = nullptr;      // the receiver's

 private:
  enum class Stage { kQueued, kAnnouncing, kOffered, kStreaming, kZeroCopy, kCommitted, kEnded };

  struct Outgoing {
    uint64_t id;
    TransferPtr transfer;  // null in the answer to a fetch
    uint64_t publication = 0;
    std::string request = {};  // until it is announced
    Stage stage = Stage::kQueued;
    OutgoingMessage message = {};
    Cursor cursor = {};  // over the head, and later over the pulled tensors
    bool head_ending = false;
    bool eager = false;
    bool zero_copy = false;
    RequestPtr push = {};  // of a push
    uint64_t attempt = 0;
    BytesByBackend bytes_by_backend = {};
    // The most of its offered bytes that were written in one attempt, and that the receiver had.
    uint64_t most_written = 0, most_reported = 0;
  };
  using OutgoingPtr = std::shared_ptr<Outgoing>;

  void use_credit(const std::string& tag, size_t head_size);
  void enqueue(Outgoing outgoing);
  void mark_dirty();
  void on_fetch(const Frame& frame, std::string_view body);
  void on_pull(const OutgoingPtr& outgoing, const Frame& frame, std::string_view bits);

  void stream(const OutgoingPtr& outgoing, std::vector<Region> regions);
  bool should_use_zero_copy(uint64_t size) const;

  bool start_frame();
  OutgoingPtr next_message();
  OutgoingPtr first_queued(std::string_view tag) const;
  void announce(const OutgoingPtr& outgoing);
  bool prepare_answer(const OutgoingPtr& outgoing);
  void start_head_fragment(const OutgoingPtr& outgoing);
  bool start_data();
  void frame_written(const OutgoingPtr& outgoing);
  void note_written(Outgoing& outgoing);
  void note_progress(Outgoing& outgoing, uint64_t& most, uint64_t offered_bytes);

  void withdraw(OutgoingPtr outgoing, Withdrawal why, std::string_view detail = {});
  void end(OutgoingPtr outgoing, std::optional<Error> error = {});
  void dequeue(Outgoing& outgoing);

  Framer& framer_;
  TransferTable& transfers_;
  const Publications& publications_;
  const Route route_;
  const Secret salt_;

  std::map<uint64_t, OutgoingPtr> queued_;  // ids rise, so this is posting order
  std::unordered_map<uint64_t, OutgoingPtr> started_, pushes_;
  std::set<std::pair<uint64_t, uint64_t>> by_publication_;  // the fetches among started_
  OutgoingPtr announcing_;           // heads do not interleave with each other
  std::deque<OutgoingPtr> streams_;  // these take turns, a frame each
  OutgoingPtr current_;              // whose frame the framer is writing
  bool data_next_ = false;           // heads and data take turns too
  bool dirty_ = false;               // there may be a frame to start

  unsigned non_eager_offers_ = 0;  // how many more offers wait for their Pull

  size_t request_bytes_ = 0;  // of the queued fetches

  int64_t credit_ = 0;
  bool said_starved_ = false;
  std::set<std::string, std::less<>> wanted_;
  std::set<std::string_view> unchecked_;  // of those, the ones that a queued message may have
  // queued_ by tag. It is only needed without credit, so it is only kept up then.
  std::set<std::pair<std::string_view, uint64_t>> by_tag_;
  uint64_t indexed_up_to_ = 0;
};

}  // namespace tx
