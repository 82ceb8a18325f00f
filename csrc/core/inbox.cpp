#include "core/inbox.h"

namespace tx {
namespace {

constexpr Duration kReportInterval = 20ms;
constexpr size_t kJobsPerPoll = 64;  // so that a poll's cost does not grow with the backlog

Error fetch_refused(const Inflow& inflow, Withdrawal why, std::string_view detail) {
  switch (why) {
    case Withdrawal::kClosed:
      return Error(Fault::kPeerLost, "Lost ", inflow.peer->address.redacted(),
                   ": it closed its endpoint.");
    case Withdrawal::kMisfit:
      return Error(Fault::kMismatch, detail);
    case Withdrawal::kWrongKey:
      return Error(Fault::kUnauthorized, "The owner did not issue this ticket, or it is damaged.");
    case Withdrawal::kMoved:
      return Error(Fault::kOther,
                   "A published tensor has lost its memory: the owner resized its "
                   "storage. Publish with copy=True to keep a snapshot.");
    case Withdrawal::kOverloaded:
      return Error(Fault::kLimitExceeded,
                   "This endpoint has too many fetches open at the owner. "
                   "Wait for some of them first.");
    default:
      return Error(Fault::kTicketExpired, "The owner has released this ticket.");
  }
}

// False, with nothing written, if a target has moved.
bool unpack_all(const char* bytes, const std::vector<Region>& targets) {
  const BriefReprieve reprieve;
  if (!std::ranges::all_of(targets,
                           [&](const Region& one) { return one.intact_under(reprieve); })) {
    return false;
  }
  for (const Region& target : targets) {
    unpack(reinterpret_cast<const std::byte*>(bytes), target.view, 0, target.view.size);
    bytes += target.view.size;
  }
  return true;
}

// Placing takes several steps, and a target that an early one has filled may move before the last.
bool into_is_intact(const Incoming& message) {
  return std::ranges::all_of(message.taker->payload.regions, &Region::intact);
}

}  // namespace

// ---- Calls from the application ----

void Inbox::receive(const TransferPtr& receive) {
  mailbox_.add(receive);
  if (mailbox_.message_count() == 0 && !receive->peer)
    return budget_.solicit(receive->tag, nullptr);
  look_at(receive->tag, receive->peer);
  match_all();
}

void Inbox::fetch(const TransferPtr& fetch, Inflow& inflow) {
  inflow.fetches.emplace(fetch->id, fetch);
  const Secret proof = derive(fetch->ticket.owner.secret, bytes_of(inflow.salt));
  inflow.framer.post(FrameType::kFetch, fetch->id, fetch->ticket.publication,
                     std::string(bytes_of(proof)) + fetch->request);
}

void Inbox::cancel(const TransferPtr& transfer, Inflow* inflow) {
  if (transfer->match) {
    advance(transfer->match);
    return match_all();
  }
  if (inflow) {
    inflow->fetches.erase(transfer->id);
    inflow->framer.post(FrameType::kDecline, transfer->id);
  } else {
    mailbox_.remove(*transfer);
  }
  ledger_.fail(*transfer, *transfer->cancellation);
}

// ---- Links and peers that end ----

void Inbox::close(Inflow& inflow, const Error& error) {
  budget_.close(inflow);
  for (const auto& [id, fetch] : std::exchange(inflow.fetches, {})) ledger_.fail(*fetch, error);
  while (!inflow.offers.empty()) {
    IncomingPtr message = inflow.offers.begin()->second;
    leave_link(*message, std::nullopt);
    message->broken = error;
    advance(message);
  }
  match_all();
}

void Inbox::on_lost(const PeerPtr& peer) {
  for (const TransferPtr& receive : mailbox_.receives_naming(peer.get())) {
    look_at(receive->tag, peer);
  }
  match_all();
}

void Inbox::shut(const Error& error) {
  shut_ = error;
  put_back_.clear();
  has_put_back_ = false;
  for (const TransferPtr& receive : mailbox_.receives()) {
    mailbox_.remove(*receive);
    ledger_.fail(*receive, error);
  }
  for (const IncomingPtr& message : mailbox_.messages()) abort(message, error);
  for (const IncomingPtr& message : std::list(working_)) abort(message, error);
  match_all();
}

// ---- Frames ----

void Inbox::handle(Inflow& inflow, const Frame& frame, std::string& body) {
  if (frame.type == FrameType::kHead) {
    on_head(inflow, frame, body);
  } else if (frame.type == FrameType::kWithdraw) {
    on_withdraw(inflow, frame, body);
  } else if (frame.type == FrameType::kStarved) {
    budget_.on_starved(inflow);
  } else if (frame.flags & kPushed) {
    if (inflow.importer) inflow.importer->link->on_data(frame.id);
  } else if (Cursor* cursor = sink(inflow, frame, 0)) {
    IncomingPtr message = inflow.offers.at(frame.id);
    if (frame.type == FrameType::kCommit) {
      require(cursor->remaining() == 0, "a commit before the last byte");
      on_commit(message);
    } else if (cursor->remaining() == 0 && (frame.flags & kLent)) {
      inflow.framer.post(FrameType::kPull, frame.id, ++message->attempt, message->no_bits());
    }
  }
  match_all();
}

Cursor* Inbox::sink(Inflow& inflow, const Frame& frame, size_t size) {
  Cursor* cursor = nullptr;
  if (frame.flags & kPushed) {
    if (inflow.importer) cursor = inflow.importer->link->sink(frame.id);
  } else if (auto found = inflow.offers.find(frame.id); found != inflow.offers.end()) {
    Incoming& message = *found->second;
    if (message.stage == Stage::kPulling && message.attempt == frame.arg) cursor = &message.cursor;
  }
  require(!cursor || size <= cursor->remaining(), "more data than was pulled");
  return cursor;
}

void Inbox::on_head(Inflow& inflow, const Frame& frame, std::string& body) {
  note_head(inflow, frame.id, body);
  std::string& partial = inflow.partial_head;
  if ((frame.flags & kMore) || !partial.empty()) {
    require(partial.empty() || frame.id == inflow.partial_id, "interleaved heads");
    require(partial.size() + body.size() <= kMaxHead, "a head is too long");
    partial += body;
    inflow.partial_id = frame.id;
    if (frame.flags & kMore) return;
  }
  const bool fetched = inflow.peer->role == Peer::Role::kOwner;
  if (!fetched) {
    // What is still unread on a link that the sender has given up would arrive out of order.
    require(frame.arg >= inflow.peer->epoch, "a message on a link that it has replaced");
    inflow.peer->epoch = frame.arg;
    if (partial.empty() && deliver_as_expected(inflow, body)) return;
  }

  auto message = std::make_shared<Incoming>(std::exchange(partial.empty() ? body : partial, {}));
  message->peer = inflow.peer;
  message->route = inflow.route;
  message->id = frame.id;
  message->fetched = fetched;
  if (message->offered_size == 0) {
    message->stage = Stage::kLanded;
  } else {
    require(inflow.offers.emplace(frame.id, message).second, "a repeated offer");
    message->inflow = &inflow;
    message->eager = (frame.flags & kEager) && inflow.route == Route::kTcp;
    message->sender_is_blocked = frame.flags & kBlocking;
  }

  if (message->fetched) {
    auto fetch = inflow.fetches.extract(frame.id);
    fetch ? take(message, fetch.mapped()) : end(message);
    if (message->inflow) pause_if_eager(*message);
    return;
  }
  mailbox_.add(message);
  budget_.on_head(inflow, message->tag, message->head_size());
  budget_.charge(*message, false);
  if (shut_) return abort(message, *shut_);
  look_at(message->tag, message->peer);
  match_all();
  if (!message->inflow) return;
  if (!message->taker) await_receive(message);
  pause_if_eager(*message);
}

// If none comes in time, an offer lands early.
void Inbox::await_receive(const IncomingPtr& message) {
  if (message->stage == Stage::kOffered && message->due == kNever)
    budget_.schedule(message, ledger_.now);
}

void Inbox::pause_if_eager(Incoming& message) {
  if (std::exchange(message.eager, false))
    message.inflow->framer.post(FrameType::kPause, message.id);
}

// The shortcut for small messages. If a waiting receive's `into` would have the very same head, up
// to the inline bytes, there is nothing to decode, check or queue.
bool Inbox::deliver_as_expected(Inflow& inflow, std::string& head) {
  const std::string_view tag = Reader(head).text();
  const TransferPtr receive = mailbox_.receiver(tag, inflow.peer.get());
  if (!receive || !receive->has_into() || receive->payload.fence) return false;
  const Parcel& expected = receive->parcel;
  if (head.size() != expected.head.size() + expected.size || expected.has_offer() ||
      !head.starts_with(expected.head) || mailbox_.first(tag, inflow.peer.get()) ||
      !unpack_all(head.data() + expected.head.size(), receive->payload.regions)) {
    return false;
  }
  mailbox_.remove(*receive);
  budget_.on_head(inflow, tag, head.size());
  budget_.solicit(tag, inflow.peer.get());
  receive->wrote = true;
  receive->peer = inflow.peer;
  receive->arrival = mailbox_.next_arrival();
  receive->head.swap(head);
  ledger_.succeed(*receive, {inflow.route, expected.size});
  return true;
}

void Inbox::on_commit(const IncomingPtr& message) {
  if (message->cursor.abandoned() || !message->landing_intact()) {
    return give_back(message, into_moved());
  }
  message->inflow->framer.post(FrameType::kAck, message->id, 0, encode(message->shares));
  leave_link(*message, std::nullopt);
  set_stage(*message, Stage::kLanded);
  advance(message);
}

void Inbox::on_withdraw(Inflow& inflow, const Frame& frame, std::string_view detail) {
  if (inflow.importer) inflow.importer->decline_grant(frame.id);
  if (frame.id == inflow.partial_id) std::string().swap(inflow.partial_head);
  if (auto fetch = inflow.fetches.extract(frame.id)) {
    return ledger_.fail(*fetch.mapped(), fetch_refused(inflow, Withdrawal(frame.arg), detail));
  }
  auto found = inflow.offers.find(frame.id);
  if (found == inflow.offers.end()) return;
  IncomingPtr message = found->second;
  leave_link(*message, std::nullopt);
  message->broken = fetch_refused(inflow, Withdrawal(frame.arg), detail);
  message->withdrawn = !message->fetched;
  advance(message);
}

bool Inbox::poll() {
  if (taken_offers_ > 0) budget_.note_activity(ledger_.now);
  if (!moving_.empty() && ledger_.now >= next_report_) report_progress();
  bool worked = false;
  for (size_t left = std::min(working_.size(), kJobsPerPoll); left > 0; --left) {
    if (!working_.front()->job->ended()) {
      working_.splice(working_.end(), working_, working_.begin());
      continue;
    }
    const IncomingPtr message = std::move(working_.front());
    working_.pop_front();
    on_job_ended(message);
    worked = true;
  }
  while (IncomingPtr offer = budget_.next_due(ledger_.now, ledger_.blocked())) {
    land_early(offer);
    worked = true;
  }
  match_all();
  return worked;
}

// ---- Progress ----

void Inbox::note_head(Inflow& inflow, uint64_t id, std::string_view fragment) {
  if (const auto fetch = inflow.fetches.find(id); fetch != inflow.fetches.end()) {
    fetch->second->progressed_at = ledger_.now;
    return;
  }
  Reader in(inflow.partial_head.empty() ? fragment : inflow.partial_head);
  if (in.rest().size() < sizeof(uint32_t)) return;
  const auto tag_size = in.get<uint32_t>();
  ledger_.note_received(in.rest().substr(0, tag_size), inflow.peer.get());
}

void Inbox::report_progress() {
  next_report_ = ledger_.now + kReportInterval + 1us * moving_.size();
  for (Incoming* message : moving_) {
    const uint64_t arrived = std::min(message->arrived(), message->offered_size);
    if (arrived <= message->reported || !message->inflow) continue;
    message->reported = arrived;
    if (message->taker) message->taker->progressed_at = ledger_.now;
    if (message->fetched) continue;
    ledger_.note_received(message->tag, message->peer.get());
    message->inflow->framer.post(FrameType::kProgress, message->id, arrived);
  }
}

// ---- Matching ----

// A null peer stands for every lane of the tag.
void Inbox::look_at(std::string_view tag, PeerPtr peer) {
  stirred_.emplace_back(tag, std::move(peer));
}

void Inbox::match_all() {
  while (!stirred_.empty()) {
    auto [tag, peer] = std::move(stirred_.back());
    stirred_.pop_back();
    IncomingPtr message = peer ? mailbox_.first(tag, peer.get()) : mailbox_.first_from_anyone(tag);
    if (message && !message->taker) {
      if (TransferPtr receive = mailbox_.receiver(tag, message->peer.get())) {
        if (!peer) look_at(tag, nullptr);
        mailbox_.remove(*receive);
        take(message, receive);
      }
    } else if (!message && peer && peer->lost) {
      while (TransferPtr receive = mailbox_.receiver_naming(tag, peer.get())) {
        mailbox_.remove(*receive);
        ledger_.fail(*receive, *peer->lost);
      }
    }
    budget_.solicit(tag, peer.get());
  }
}

void Inbox::take(const IncomingPtr& message, const TransferPtr& taker) {
  message->taker = taker;
  taker->match = message;
  taken_offers_ += message->offered_size > 0;
  mailbox_.take(*message);
  try {
    message->aim(taker->has_into() ? &taker->payload : nullptr, taker->where);
  } catch (const Error& error) {
    return give_back(message, error);
  }
  advance(message);
}

// ---- The stages ----

void Inbox::advance(IncomingPtr message) {
  TransferPtr taker = message->taker;
  bool cancelled = taker && taker->cancellation;
  bool must_stop = message->broken || (cancelled && message->lands_in_place());
  if (message->stage == Stage::kPlacing && !message->broken) {
    // Too late to cancel: all of it is here, and only a local copy is left.
  } else if (cancelled && message->fetched && !message->broken) {
    abort(message, *taker->cancellation);
  } else if (must_stop && message->job) {
    message->job->stop();
  } else if (must_stop && message->read) {
    message->read->stop();
  } else if (message->broken) {
    end(message);
  } else if (cancelled) {
    give_back(message, *taker->cancellation);
  } else if (taker) {
    try {
      if (!is_prepared(message)) return;
      if (message->stage == Stage::kOffered && should_keep_copy(*message)) {
        error_of([&] { land(message, false); });
      }
      if (message->stage == Stage::kOffered) land(message);
      if (message->stage == Stage::kLanded) place(message);
    } catch (const Error& error) {
      if (message->stage == Stage::kOffered) message->forget_landing();
      give_back(message, error);
    }
  }
}

// If not, advance() is called again once it is.
bool Inbox::is_prepared(const IncomingPtr& message) {
  if (message->prepared || !(message->taker->payload.fence || message->needs_outputs()))
    return true;
  if (message->preparation) return false;
  auto on_ended = [this, message](std::shared_ptr<Outputs> outputs, std::optional<Error> error) {
    message->outputs = std::move(outputs);
    message->prepared = !error;
    error && !message->broken ? give_back(message, *error) : advance(message);
    match_all();
  };
  auto on_overdue = [this, message] {
    // If the host has no room, it waits for the GPU after all.
    if (message->stage == Stage::kOffered && error_of([&] { land(message, false); })) {
      message->forget_landing();
    }
  };
  message->preparation = prepare_destination(transports_, message->taker, message->output_specs(),
                                             {on_ended, on_overdue});
  budget_.unschedule(*message);
  return false;
}

// A caller that has given up on a receive may reuse `into` before it drops that receive.
bool Inbox::should_keep_copy(const Incoming& message) const {
  const Transfer& taker = *message.taker;
  return taker.in_doubt && !taker.watched && !ledger_.has_caller(taker) && !message.fetched &&
         !message.from_gpu && budget_.fits(message);
}

void Inbox::land(const IncomingPtr& message, bool may_land_in_place) {
  message->prepare_landing(may_land_in_place);
  budget_.unschedule(*message);
  budget_.charge(*message, !message->lands_in_place());
  if (message->lands_in_place()) message->taker->wrote = true;

  message->shares.clear();
  message->read_bytes = message->reported = 0;
  message->inflow->reads_by_backend || message->needs_lease() ? read(message)
                                                              : copy_or_pull(message);
}

void Inbox::copy_or_pull(const IncomingPtr& message) {
  if (const ImporterPtr& importer = message->inflow->importer) importer->decline_grant(message->id);
  std::vector<DirectCopy::Read> reads;
  if (message->inflow->why_not_direct.empty()) reads = message->direct_reads();
  if (reads.empty()) return pull(message, false);
  start(message, Stage::kCopying,
        std::make_shared<DirectCopy>(message->inflow->process, std::move(reads)));
}

void Inbox::land_early(const IncomingPtr& offer) {
  try {
    land(offer);
    ledger_.counters.early_bytes += offer->offered_size;
  } catch (const Error&) {
    offer->forget_landing();  // no memory for it now; it stays on offer for its receive
  }
}

void Inbox::read(const IncomingPtr& message) {
  Inflow& inflow = *message->inflow;
  pause_if_eager(*message);
  if (!inflow.importer) inflow.add_importer();
  message->read = read_offer(inflow.importer, message->id, *message, on_read(message));
  ++reading_;
  set_stage(*message, Stage::kReading);
}

OnRead Inbox::on_read(const IncomingPtr& message) {
  return [this, message](ReadOutcome outcome) { end_read(message, std::move(outcome)); };
}

void Inbox::end_read(const IncomingPtr& message, ReadOutcome outcome) {
  message->read_bytes = std::exchange(message->read, nullptr)->moved();
  --reading_;
  std::optional<Error>& error = outcome.error;
  if (message->stage == Stage::kPlacing && !message->broken) {
    if (!error && !into_is_intact(*message)) error = into_moved();
    if (error) set_stage(*message, Stage::kLanded);
    error ? give_back(message, *error) : end(message);
  } else if (message->broken || (message->taker && message->taker->cancellation)) {
    advance(message);
  } else if (error && outcome.blames_receive && message->lands_in_place()) {
    give_back(message, *error);
  } else if (error) {
    message->inflow->framer.post(FrameType::kDecline, message->id, uint64_t(error->fault()),
                                 error->what());
    leave_link(*message, std::nullopt);
    abort(message, *error);
  } else {
    message->shares = std::move(outcome.shares);
    message->note_read(outcome.all);
    copy_or_pull(message);
  }
  match_all();
}

void Inbox::pull(const IncomingPtr& message, bool after_direct_copy) {
  auto [bits, cursor] = message->pull(after_direct_copy);
  if (after_direct_copy) {
    for (const DirectCopy::Read& read : message->direct_reads()) {
      ledger_.counters.direct_bytes += read.to.view.size;
    }
  }
  if (!std::exchange(message->eager, false)) {
    message->inflow->framer.post(FrameType::kPull, message->id, ++message->attempt, bits);
  }
  set_stage(*message, Stage::kPulling);
  message->cursor = std::move(cursor);
}

void Inbox::place(const IncomingPtr& message) {
  std::vector<Placement> placements = message->place();
  message->taker->wrote = true;
  if (should_keep_copy(*message)) error_of([&] { message->keep_copies(placements); });
  if (placements.empty()) return upload(message);
  start(message, Stage::kPlacing, std::make_shared<LocalCopy>(std::move(placements)));
}

void Inbox::upload(const IncomingPtr& message) {
  Uploads uploads = message->take_uploads();
  if (uploads.to.empty()) return end(message);
  message->read = tx::upload(transports_, std::move(uploads), on_read(message));
  ++reading_;
  set_stage(*message, Stage::kPlacing);
}

void Inbox::start(const IncomingPtr& message, Stage stage, std::shared_ptr<Job> job) {
  set_stage(*message, stage);
  working_.push_back(message);
  copier_.submit(message->job = std::move(job));
}

void Inbox::on_job_ended(const IncomingPtr& message) {
  std::shared_ptr<Job> job = std::move(message->job);
  if (!job->complete()) copier_.forget(*job);
  bool cancelled = message->taker && message->taker->cancellation;
  if (message->broken) {
    end(message);
  } else if (message->stage == Stage::kPlacing) {
    if (job->complete() && into_is_intact(*message)) return upload(message);
    set_stage(*message, Stage::kLanded);
    give_back(message, into_moved());
  } else if (cancelled) {
    give_back(message, *message->taker->cancellation);
  } else {
    // EFAULT and ESRCH concern this one offer, and its owner will say what became of it.
    int code = job->failure();
    if (code && code != EFAULT && code != ESRCH) {
      message->inflow->why_not_direct = why_direct_copy_failed(code);
    }
    pull(message, job->complete());
  }
}

// ---- Endings ----

// Fails the taker, and leaves the message for the next receive if that can be done.
void Inbox::give_back(const IncomingPtr& message, Error error) {
  bool landed = message->stage == Stage::kLanded;
  if (message->fetched || (landed && message->consumed_by_placing())) return abort(message, error);
  const bool start_over = message->lands_in_place();
  if (start_over) {
    if (message->stage == Stage::kPulling) {
      message->inflow->framer.post(FrameType::kPause, message->id);
    }
    message->forget_landing();
    set_stage(*message, Stage::kOffered);
  }
  await_receive(message);
  message->aim(nullptr, Where::kHost);
  ledger_.fail(*release_taker(*message), error);
  // Otherwise a caller that polls with a short timeout would start it over for ever.
  const bool given_up = error.fault() == Fault::kTimeout || error.fault() == Fault::kCancelled;
  if (start_over && given_up && budget_.fits(*message)) land_early(message);
  mailbox_.give_back(message);
  look_at(message->tag, message->peer);
}

void Inbox::abort(const IncomingPtr& message, const Error& error) {
  leave_link(*message, FrameType::kDecline);
  message->broken = error;
  message->withdrawn = false;
  advance(message);
}

// The message is delivered, unless it is broken.
void Inbox::end(const IncomingPtr& message) {
  leave_link(*message, FrameType::kDecline);
  set_stage(*message, Stage::kEnded);
  if (message->broken || message->fetched) message->finish();
  if (message->broken && message->put_back) forget_put_back(*message);
  if (!message->fetched) {
    mailbox_.remove(*message);
    budget_.unschedule(*message);
    budget_.discharge(*message);
    look_at(message->tag, message->peer);
  }
  if (!message->taker) return;
  const TransferPtr taker = release_taker(*message);
  if (!message->withdrawn) {
    taker->peer = message->peer;
    if (message->broken) return ledger_.fail(*taker, *message->broken);
    taker->arrival = message->arrival;
    if (message->put_back) message->delivered_to = taker;
    ledger_.succeed(*taker, Carriage::of(message->route, message->size, message->shares),
                    message->put_back);
  } else if (taker->cancellation) {
    ledger_.fail(*taker, *taker->cancellation);
  } else {
    taker->match = nullptr;
    mailbox_.add(taker);
    look_at(taker->tag, taker->peer);
  }
}

TransferPtr Inbox::release_taker(Incoming& message) {
  if (message.preparation) std::exchange(message.preparation, nullptr)->stop();
  message.prepared = false;
  taken_offers_ -= message.offered_size > 0;
  return std::exchange(message.taker, nullptr);
}

void Inbox::set_stage(Incoming& message, Stage stage) {
  const bool was_moving = Incoming::is_moving(message.stage),
             is_moving = Incoming::is_moving(stage);
  if (is_moving && !was_moving) message.moving_at = moving_.insert(moving_.end(), &message);
  if (was_moving && !is_moving) moving_.erase(message.moving_at);
  pulling_ += (stage == Stage::kPulling) - (message.stage == Stage::kPulling);
  if (message.stage == Stage::kPulling) message.cursor = {};
  message.stage = stage;
}

void Inbox::leave_link(Incoming& message, std::optional<FrameType> farewell) {
  Inflow* inflow = std::exchange(message.inflow, nullptr);
  if (!inflow) return;
  if (inflow->importer) inflow->importer->decline_grant(message.id);
  if (farewell) inflow->framer.post(*farewell, message.id);
  inflow->offers.erase(message.id);
}

}  // namespace tx
