// The receiver's half of the protocol, for all of an endpoint's links. See wire.h for the frames.
//
// receiver.cpp handles calls and frames, and receiver_matching.cpp matches each message with a
// receive. receiver_stages.cpp then takes the message through these stages:
//
//   stage     what happens                          next
//   Offered   it waits for a receive, or until      Reading, on a backend or with a GPU at an end;
//             the budget says to pull it early      else Copying, if the direct copy applies;
//                                                   else Pulling
//   Reading   transports read tensors               Copying or Pulling
//   Copying   the direct copy reads tensors         Pulling
//   Pulling   Data brings the rest, if any          Arrived, at Commit; or Comparing, in a TieCheck
//   Comparing a round's digests are computed        Offered
//   Arrived   it waits for a receive                Placing, or the end if nothing is left to copy
//   Placing   local copies fill the receive         the end
//
// A message whose tensors are all inline starts at Arrived.
//
// A lane's messages are matched one at a time. Over tcp, those that follow a moving one are pulled
// into blocks meanwhile, for as many bytes as could be copied in the round trips that this saves.
//
// If a receive's tensors are on a GPU or pinned, nothing is written until they exist and the
// caller's stream has finished with them. If that takes long, the offer is pulled into blocks of
// the receive pool meanwhile.
//
// When a receive fails or is cancelled, its message is requeued for the next receive. It starts
// again from Offered if it was being written in place. When a message is withdrawn, its receive
// waits for the next message. Neither happens while a copy or a transport may still write, so every
// such event goes through advance(), which stops the writer first.
//
// receiver_put_back.cpp undoes a delivery whose receive has not been collected. Later messages of
// the lane may have been delivered by then. So each receive is checked as it is collected, and is
// matched again if it would overtake a message that was put back.
//
// No I/O, and the time is passed in. Used under the engine's lock.
#pragma once

#include "protocol/budget.h"

namespace tx {

class Receiver {
 public:
  Receiver(Transports& transports, Copier& copier, uint64_t budget)
      : transports_(transports),
        transfers_(transports.transfers),
        copier_(copier),
        budget_(budget, matcher_) {}

  // ---- Calls from the application ----

  void receive(const TransferPtr& receive);
  void fetch(const TransferPtr& fetch, ReceiveState& link);
  // The transfer's `cancellation` must be set. `link` is null unless it is an unanswered fetch.
  void cancel(const TransferPtr& transfer, ReceiveState* link);
  // Lets a served write that was held back go on.
  void resume(Transfer& write);

  // ---- For a receive that has ended, and has not been collected ----

  // Copies the message out of the receive's memory. For a receive that has succeeded, this must
  // come before put_back() or match_again(). It needs no lock, and changes nothing if it throws.
  static void copy_to_blocks(Transfer& receive, const IncomingMessage::Download& download);
  // Fails the receive, and makes its message the first of its lane again.
  void put_back(Transfer& receive, Error why);
  // Whether an earlier message of the receive's lane has been put back.
  bool overtakes(const Transfer& receive) const { return first_overtaken(receive) != nullptr; }
  // Takes away the receive's message or error, and has it wait for the message that it overtook.
  // If it has a cancellation that came too late to stop it, it fails instead.
  void match_again(const TransferPtr& receive);
  void collect(const Transfer& receive);
  // While this is false, overtakes() and collect() can be skipped. It needs no lock.
  bool has_put_back() const { return has_put_back_.load(std::memory_order_relaxed); }

  // ---- Links and peers ----

  void open(ReceiveState& link) { budget_.open(link); }
  void close(ReceiveState& link, const Error& error);
  // Fails the fetches on a link to a publisher, and leaves the link open.
  void fail_fetches(ReceiveState& link, const Error& error);
  // The peer's `lost` must be set. Receives that name it fail once its messages have run out.
  void on_lost(const PeerPtr& peer);
  // Keeps the loss of a peer for the next receive from a list that names it. That receive reports
  // it after the messages that have arrived by now.
  void keep_loss(Peer& peer) { peer.loss_turn = matcher_.next_number(); }
  // Makes the waiting receives whose lists name the alias take the messages of its member.
  void on_identified(const Peer& alias);
  // Fails every receive, and declines every message from now on.
  void shut(const Error& error);

  void handle(ReceiveState& link, const Frame& frame, std::string& body);
  // Returns where a Data frame's bytes go, or null to discard them.
  static RegionStreamPtr sink(ReceiveState& link, const Frame& frame);
  // Some of the Data on its way has been lost, so everything that is incomplete is pulled again.
  void on_data_lost(ReceiveState& link);
  // Counts a part of a head as progress. `fragment` is what has arrived of the current frame.
  void note_head(ReceiveState& link, uint64_t id, std::string_view fragment);

  // ---- For the progress loop ----

  // Handles the copies that have ended, and pulls the offers that are due. False if there were
  // none.
  bool poll();
  Time next_timer() const { return budget_.next_timer(transfers_.blocked()); }
  bool copying() const { return !with_jobs_.empty(); }
  bool reading() const { return reading_ > 0; }
  bool pulling() const { return pulling_ > 0; }

  bool has_message(std::string_view tag, const Peer& peer) const {
    return matcher_.has_message(tag, &peer);
  }
  size_t queued_messages() const { return matcher_.message_count(); }
  std::vector<std::string_view> queued_tags(size_t most) const { return matcher_.tags(most); }
  bool fits_budget(const Incoming& message) const { return budget_.fits(message); }
  uint64_t queued_bytes() const { return budget_.held(); }

 private:
  using Stage = Incoming::Stage;

  // receiver.cpp
  void on_head(ReceiveState& link, const Frame& frame, std::string& body);
  bool deliver_as_expected(ReceiveState& link, std::string& head);
  void refuse_unmapped(ReceiveState& link, uint64_t id, const Incoming& message, const Error& why);
  void add_answer(ReceiveState& link, const IncomingPtr& message);
  void add_message(ReceiveState& link, const IncomingPtr& message);
  void on_withdraw(ReceiveState& link, const Frame& frame, std::string_view detail);
  void report_progress();

  // receiver_matching.cpp
  void post_again(const TransferPtr& receive);
  void unpost(const Transfer& receive);
  void match_list(const TransferPtr& receive);
  void mark_dirty(std::string_view tag, PeerPtr peer);
  void match_all();
  void match_lane(std::string_view tag, const PeerPtr& peer);
  void match_any_lane(std::string_view tag);
  void try_to_match(const IncomingPtr& message);
  void match(const IncomingPtr& message, const TransferPtr& receive);

  // receiver_stages.cpp
  void advance(IncomingPtr message);
  void on_cancelled(const IncomingPtr& message, Error why);
  void deliver(const IncomingPtr& message);
  bool prepare(const IncomingPtr& message);
  bool needs_backup(const Incoming& message) const;

  void schedule_early_pull(const IncomingPtr& message);
  void pull_early(const IncomingPtr& offer);
  void pull_ahead(ReceiveState& link, std::string_view tag);
  void accept_offer(const IncomingPtr& message, bool allow_in_place);
  void start_reading(const IncomingPtr& message);
  void on_read_ended(const IncomingPtr& message, ReadOutcome outcome);
  void start_copying(const IncomingPtr& message);
  void on_copy_ended(const IncomingPtr& message, const Job& job);
  void start_pulling(const IncomingPtr& message);
  void post_pull(Incoming& message, std::string_view bits);
  void on_commit(const IncomingPtr& message);
  void on_compared(const IncomingPtr& message, const Job& job);
  void start_placing(const IncomingPtr& message);
  void start_uploads(const IncomingPtr& message);
  void fail_placing(const IncomingPtr& message, const Error& error);

  void start_job(const IncomingPtr& message, Stage stage, std::shared_ptr<Job> job);
  void on_job_ended(const IncomingPtr& message);
  OnRead task_callback(const IncomingPtr& message);

  void requeue(const IncomingPtr& message, Error error);
  void fail(const IncomingPtr& message, const Error& error);
  void finish(const IncomingPtr& message);
  void finish_receive(const IncomingPtr& message);
  TransferPtr detach_receive(Incoming& message);
  void set_stage(Incoming& message, Stage stage);
  static void pause_if_eager(Incoming& message);
  static void end_offer(Incoming& message, std::optional<FrameType> last_frame = {});

  // receiver_put_back.cpp
  void restore(const IncomingPtr& message);
  void forget_put_back(const Incoming& message);
  IncomingPtr first_overtaken(const Transfer& receive) const;
  IncomingPtr first_overtaken(const Transfer& receive, std::string_view lane_tag) const;

  Transports& transports_;
  TransferTable& transfers_;
  Copier& copier_;
  Matcher matcher_;
  Budget budget_;
  std::optional<Error> shut_;

  // The lanes to match again. This is a list and not recursion, since one event can unblock
  // thousands of messages.
  std::vector<std::pair<std::string, PeerPtr>> dirty_;

  std::list<Incoming*> moving_;  // the messages that are between Offered and Arrived
  Time next_report_;
  std::list<IncomingPtr> with_jobs_;
  size_t reading_ = 0;  // messages that have a `task`
  size_t pulling_ = 0;
  size_t matched_offers_ = 0;

  std::map<Matcher::Key, IncomingPtr> put_back_;  // in both their lanes, until they are collected
  std::atomic<bool> has_put_back_ = false;
};

}  // namespace tx
