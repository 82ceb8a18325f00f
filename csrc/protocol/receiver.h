// The receiver's half of the protocol, for all of an endpoint's links. See wire.h for the frames.
//
//   stage     event                                  next
//   (a head with every tensor inline starts at Landed)
//   Offered   a receive takes it, or it falls due    Copying, if any tensor can be read directly
//                                                    Reading, by a backend or for a GPU
//   Reading   the transports are done               Copying or Pulling, unless it failed
//   Copying   the job ends, however it went          Pulling
//   Pulling   Commit                                 Landed
//   Landed    a receive has taken it                 Placing
//   Placing   the job ends, and then the uploads     the end
//
// A receive whose tensors are on a GPU, or pinned, writes nothing until they exist and its stream
// has finished with them. If that takes long, an offer lands in blocks meanwhile.
//
// A receive that fails or is cancelled gives its message back: to Offered if it was landing in
// `into`, and otherwise just as it is. A withdrawn message gives its receive back. Nothing ends or
// goes back while a job or a backend may still write, which is why every such event goes through
// advance().
//
// A message that has been delivered can still be put back, until its receive has been collected.
// Later messages of its lane may have been delivered by then. So a receive is asked at collection
// whether it overtakes one that was put back, and if so it is matched again.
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

  void receive(const TransferPtr& receive);
  void fetch(const TransferPtr& fetch, ReceiveState& link);
  // For a transfer whose `cancellation` is set. A fetch also names its link.
  void cancel(const TransferPtr& transfer, ReceiveState* link);
  // These five are for a receive that has ended, and has not been collected. If it has succeeded,
  // put_back() and match_again() need copy_to_blocks() first, which needs no lock. If that throws,
  // the receive is as it was.
  static void copy_to_blocks(Transfer& receive, const IncomingMessage::Download& download);
  // The receive fails, and its message is first in its lane again.
  void put_back(Transfer& receive, Error why);
  // The receive gives up its message, or its error, and waits for the message that it overtook.
  // One that had been cancelled too late fails instead.
  void match_again(const TransferPtr& receive);
  bool overtakes(const Transfer& receive) const { return first_overtaken(receive) != nullptr; }
  void collect(const Transfer& receive);
  // While it is false, those last two have nothing to do. It needs no lock.
  bool has_put_back() const { return has_put_back_.load(std::memory_order_relaxed); }

  bool has_message(std::string_view tag, const Peer& peer) const {
    return matcher_.first(tag, &peer) != nullptr;
  }

  void open(ReceiveState& link) { budget_.open(link); }
  void close(ReceiveState& link, const Error& error);
  // For a peer whose `lost` is set: its receives fail once its messages have run out.
  void on_lost(const PeerPtr& peer);
  // Ends every receive, and from now on turns every message away.
  void shut(const Error& error);

  void handle(ReceiveState& link, const Frame& frame, std::string& body);
  Cursor* sink(ReceiveState& link, const Frame& frame, size_t size);
  // More of a head has arrived. `fragment` is the start of its current frame.
  void note_head(ReceiveState& link, uint64_t id, std::string_view fragment);

  // Moves on from jobs that have ended, and pulls offers that are due. False if there were none.
  bool poll();
  Time next_timer() const { return budget_.next_timer(transfers_.blocked()); }
  bool copying() const { return !working_.empty(); }
  bool reading() const { return reading_ > 0; }
  bool pulling() const { return pulling_ > 0; }

  size_t queued_messages() const { return matcher_.message_count(); }
  std::vector<std::string_view> queued_tags(size_t most) const { return matcher_.tags(most); }
  uint64_t queued_bytes() const { return budget_.held(); }

 private:
  using Stage = Incoming::Stage;

  void on_head(ReceiveState& link, const Frame& frame, std::string& body);
  void await_receive(const IncomingPtr& message);
  static void pause_if_eager(Incoming& message);
  bool deliver_as_expected(ReceiveState& link, std::string& head);
  void on_commit(const IncomingPtr& message);
  void on_withdraw(ReceiveState& link, const Frame& frame, std::string_view detail);

  void report_progress();

  void restore(const IncomingPtr& message);
  void forget_put_back(const Incoming& message);
  IncomingPtr first_overtaken(const Transfer& receive) const;

  void mark_dirty(std::string_view tag, PeerPtr peer);
  void match_all();
  void match(const IncomingPtr& message, const TransferPtr& receive);
  void advance(IncomingPtr message);
  bool is_prepared(const IncomingPtr& message);
  bool should_keep_copy(const Incoming& message) const;
  void land(const IncomingPtr& message, bool allow_in_place = true);
  void pull_early(const IncomingPtr& offer);
  void read(const IncomingPtr& message);
  OnRead on_read(const IncomingPtr& message);
  void end_read(const IncomingPtr& message, ReadOutcome outcome);
  void copy_or_pull(const IncomingPtr& message);
  void pull(const IncomingPtr& message, bool after_direct_copy);
  void place(const IncomingPtr& message);
  void upload(const IncomingPtr& message);
  void start(const IncomingPtr& message, Stage stage, std::shared_ptr<Job> job);
  void on_job_ended(const IncomingPtr& message);

  void give_back(const IncomingPtr& message, Error error);
  void fail(const IncomingPtr& message, const Error& error);
  void finish(const IncomingPtr& message);
  TransferPtr detach_receive(Incoming& message);
  void set_stage(Incoming& message, Stage stage);
  static void leave_link(Incoming& message, std::optional<FrameType> last_frame);

  Transports& transports_;
  TransferTable& transfers_;
  Copier& copier_;
  Matcher matcher_;
  Budget budget_;
  std::optional<Error> shut_;

  std::map<Matcher::Key, IncomingPtr> put_back_;  // until they are collected
  std::atomic<bool> has_put_back_ = false;

  std::list<Incoming*> moving_;
  Time next_report_;
  std::list<IncomingPtr> working_;  // those with a job
  size_t reading_ = 0;
  size_t pulling_ = 0;
  size_t matched_offers_ = 0;
  // Lanes in which something has changed. A list, not recursion: one event can free thousands.
  std::vector<std::pair<std::string, PeerPtr>> dirty_;
};

}  // namespace tx
