// The owner's half of the protocol, on one link. See wire.h for the frames.
//
//   stage         event                         next
//   Queued        there is credit, or a Want    Announcing
//   Announcing    the head is written           Offered; Streaming if eager; the end if all inline
//   Offered       Pull                          Streaming
//   Streaming     the last Data is written      Spliced, if it was zero-copy; else Committed
//   Spliced       Pull                          Streaming
//   Committed     Ack                           the end
//   any after Offered: Pause                    Offered
//
// A write does not end there, but is Delivered until the owner says how it has ended (writes.h).
// Until Committed an offer can be withdrawn at once. After it, the receiver decides.
//
// A fetch may name a watermark. It is then held, and joins the queue only once the owner has raised
// its publication's watermark that far, or has released it. Such fetches of one publication are a
// lane. So a reader can ask ahead for the parts of a tensor that its owner is still filling.
//
// sender_data.cpp has the stage Streaming, and sender.cpp the rest.
// No I/O and no clock. Used under the engine's lock.
#pragma once

#include <list>
#include <map>
#include <set>
#include <unordered_map>

#include "protocol/exporter.h"
#include "protocol/framer.h"
#include "protocol/publications.h"
#include "protocol/transfer_table.h"

namespace tx {

class DataConnections;

class Sender {
  struct Outgoing;

 public:
  using OutgoingPtr = std::shared_ptr<Outgoing>;

  Sender(Framer& framer, TransferTable& transfers, const Publications& publications,
         LinkRoute route, const Secret& salt)
      : framer_(framer),
        transfers_(transfers),
        publications_(publications),
        route_(route),
        salt_(salt) {}

  // Starts a send or a write.
  void send(const TransferPtr& transfer);
  void cancel(const Transfer& transfer);
  void withdraw(uint64_t publication);
  // Queues the held fetches of this publication that need not wait any longer.
  void resume(uint64_t publication);
  void fail_all(const Error& error);

  bool is_idle() const { return queued_.empty() && held_.empty() && started_.empty(); }
  // Whether a write has been announced, so that the ticket's owner may ask for its bytes.
  bool has_written() const { return has_written_; }
  // Returns null unless that offer stands and waits for its Pull.
  const OutgoingMessage* offer(uint64_t id) const;
  // Completes the sentence "The send is waiting for ...". `peer` is the receiver's name.
  std::string waiting_for(const Transfer& send, std::string_view peer) const;
  // Streams a batch of a lease as Data frames, and then finishes the request. Throws if the id is
  // in use.
  void push(uint64_t id, std::vector<Region> regions, RequestPtr request);
  // Makes the push stop reading its regions.
  void cancel_push(uint64_t id);

  void handle(const Frame& frame, std::string_view body);
  // Writes a bounded amount. Returns false if it wrote nothing.
  bool write();
  bool has_output() const { return framer_.has_output() || current_ || dirty_; }

  // For the data connections. start_spread_frame() starts a frame of a stream that is spread over
  // `connections` of them, and returns null if there is none. Otherwise frame_written() must get
  // its result as soon as the framer has written that frame.
  bool has_spread_data() const { return !spread_.empty(); }
  bool has_data() const { return has_spread_data() || !on_link_.empty(); }
  OutgoingPtr start_spread_frame(Framer& framer, size_t connections);
  void frame_written(const OutgoingPtr& outgoing);
  void mark_dirty();

  // Below this size, a zero-copy send saves less than its extra round trip costs.
  size_t smallest_zero_copy = 256 * KiB;
  DataConnections* data_connections = nullptr;  // only a tcp link has them
  // Set when the link first carries a message, and higher than on any earlier link. The receiver
  // uses it to reject messages from a link that has been replaced.
  uint64_t epoch = 0;
  bool read_by_backend = false;        // the receiver may use a backend, so no head is eager
  std::shared_ptr<Exporter> exporter;  // null until the peer first needs a transport
  PeerHistory* history = nullptr;      // the peer's

 private:
  enum class Stage {
    kQueued,
    kAnnouncing,
    kOffered,
    kStreaming,
    kSpliced,
    kCommitted,
    kDelivered,
    kEnded
  };

  struct Outgoing {
    bool is(TransferKind kind) const { return transfer && transfer->kind == kind; }

    uint64_t id;
    TransferPtr transfer;  // null in the answer to a fetch, and in a push
    uint64_t publication = 0;
    std::string request = {};  // a fetch's selection, until it is announced
    std::optional<uint64_t> watermark = {};
    Stage stage = Stage::kQueued;
    OutgoingMessage message = {};
    RegionStreamPtr bytes = {};  // the head, and later the pulled tensors
    size_t started_bytes = 0;    // those that frames have been started for
    bool head_ending = false;    // the last fragment of its head has been started
    bool eager = false;
    bool zero_copy = false;
    RequestPtr push = {};  // set if this is a push and not a message
    uint64_t attempt = 0;
    Time committed_at = {};
    BytesByTransport bytes_by_transport = {};
    // The high-water marks of its offered bytes: those written in one attempt, and those that the
    // receiver has reported.
    uint64_t most_written = 0, most_reported = 0;
  };

  // The streams that have bytes to start. Lanes take turns, a frame each, and within a lane the
  // oldest stream goes first.
  class Turns {
   public:
    void add(OutgoingPtr stream);
    // Returns null if there is none.
    OutgoingPtr next();
    bool empty() const { return lanes_.empty(); }

   private:
    std::map<uint64_t, std::list<OutgoingPtr>> lanes_;
    uint64_t last_lane_ = 0;
  };

  void use_credit(const std::string& tag, size_t head_size);
  void enqueue(Outgoing outgoing);
  bool must_wait(const Outgoing& fetch) const;
  void on_fetch(const Frame& frame, std::string_view body);
  void on_write_ended(const OutgoingPtr& outgoing, const Frame& frame, std::string_view body);
  void on_delivered(const OutgoingPtr& outgoing);
  void on_pause(const OutgoingPtr& outgoing, const Frame& frame);
  void on_pull(const OutgoingPtr& outgoing, const Frame& frame, std::string_view bits);

  void stream(const OutgoingPtr& outgoing, std::vector<Region> regions);
  bool should_use_zero_copy(uint64_t size) const;
  bool should_spread(uint64_t size) const;

  bool start_frame();
  OutgoingPtr next_message();
  OutgoingPtr first_queued(std::string_view tag) const;
  void announce(const OutgoingPtr& outgoing);
  bool prepare_answer(const OutgoingPtr& outgoing);
  void start_head_fragment(const OutgoingPtr& outgoing);
  bool start_data();
  void start_data_frame(Framer& framer, Outgoing& outgoing, size_t most);
  void on_streamed(const OutgoingPtr& outgoing);
  void note_written(Outgoing& outgoing);
  void note_progress(Outgoing& outgoing, uint64_t& most, uint64_t offered_bytes);

  void withdraw(OutgoingPtr outgoing, Withdrawal why, std::string_view detail = {});
  void end(OutgoingPtr outgoing, std::optional<Error> error = {});
  void dequeue(Outgoing& outgoing);

  Framer& framer_;
  TransferTable& transfers_;
  const Publications& publications_;
  const LinkRoute route_;
  const Secret salt_;

  std::map<uint64_t, OutgoingPtr> queued_;  // ids rise, so this is posting order
  std::map<uint64_t, OutgoingPtr> held_;    // fetches that wait for a watermark
  std::unordered_map<uint64_t, OutgoingPtr> started_, pushes_;
  std::set<std::pair<uint64_t, uint64_t>> by_publication_;  // the fetches among started_
  OutgoingPtr announcing_;  // heads do not interleave with each other
  Turns on_link_, spread_;
  OutgoingPtr current_;     // the one whose frame the framer is writing
  bool data_next_ = false;  // heads and data take turns too
  bool dirty_ = false;      // there may be a frame to start

  std::set<uint64_t> passed_segments_;  // the ids of those whose descriptors the peer has been sent
  unsigned non_eager_offers_ = 0;       // how many more offers wait for their Pull

  size_t request_bytes_ = 0;  // the size of the selections of the queued fetches

  int64_t credit_ = 0;
  bool said_starved_ = false, has_written_ = false;
  std::set<std::string, std::less<>> wanted_;  // the tags for which a Want stands
  std::set<std::string_view> unchecked_;       // the wanted tags that a queued message may have
  // An index of queued_ by tag. It is needed only without credit, so it is brought up to date only
  // then.
  std::set<std::pair<std::string_view, uint64_t>> by_tag_;
  uint64_t indexed_up_to_ = 0;
};

}  // namespace tx
