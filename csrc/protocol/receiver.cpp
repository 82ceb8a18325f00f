#include "protocol/receiver.h"

namespace tx {
namespace {

constexpr Duration kReportInterval = 20ms;
constexpr size_t kJobsPerPoll = 64;  // so that a poll's cost does not grow with the backlog

Error fetch_refused(const ReceiveState& link, Withdrawal why, std::string_view detail) {
  switch (why) {
    case Withdrawal::kClosed:
      return Error(ErrorCode::kPeerLost, "Lost ", link.peer->address.redacted(),
                   ": it closed its endpoint.");
    case Withdrawal::kBadSelection:
      return Error(ErrorCode::kMismatch, detail);
    case Withdrawal::kWrongKey:
      return Error(ErrorCode::kUnauthorized,
                   "The owner did not issue this ticket, or it is damaged.");
    case Withdrawal::kMoved:
      return Error(ErrorCode::kOther,
                   "A published tensor has lost its memory: the owner resized its "
                   "storage. Publish with copy=True to keep a snapshot.");
    case Withdrawal::kOverloaded:
      return Error(ErrorCode::kLimitExceeded,
                   "This endpoint has too many fetches open at the owner. "
                   "Wait for some of them first.");
    default:
      return Error(ErrorCode::kTicketExpired, "The owner has released this ticket.");
  }
}

// False, with nothing written, if a target has moved.
bool unpack_all(const char* bytes, const std::vector<Region>& targets) {
  const GlobalFreeGuard guard;
  if (!std::ranges::all_of(targets, [&](const Region& one) { return one.intact_under(guard); })) {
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
  return std::ranges::all_of(message.receive->payload.regions, &Region::intact);
}

}  // namespace

// ---- Calls from the application ----

void Receiver::receive(const TransferPtr& receive) {
  matcher_.add(receive);
  if (matcher_.message_count() == 0 && !receive->peer)
    return budget_.send_wants(receive->tag, nullptr);
  mark_dirty(receive->tag, receive->peer);
  match_all();
}

void Receiver::fetch(const TransferPtr& fetch, ReceiveState& link) {
  link.fetches.emplace(fetch->id, fetch);
  const Secret proof = derive(fetch->ticket.owner.secret, bytes_of(link.salt));
  link.framer.post(FrameType::kFetch, fetch->id, fetch->ticket.publication,
                   std::string(bytes_of(proof)) + fetch->request);
}

void Receiver::cancel(const TransferPtr& transfer, ReceiveState* link) {
  if (transfer->match) {
    advance(transfer->match);
    return match_all();
  }
  if (link) {
    link->fetches.erase(transfer->id);
    link->framer.post(FrameType::kDecline, transfer->id);
  } else {
    matcher_.remove(*transfer);
  }
  transfers_.fail(*transfer, *transfer->cancellation);
}

// ---- Links and peers that end ----

void Receiver::close(ReceiveState& link, const Error& error) {
  budget_.close(link);
  for (const auto& [id, fetch] : std::exchange(link.fetches, {})) transfers_.fail(*fetch, error);
  while (!link.offers.empty()) {
    IncomingPtr message = link.offers.begin()->second;
    leave_link(*message, std::nullopt);
    message->broken = error;
    advance(message);
  }
  match_all();
}

void Receiver::on_lost(const PeerPtr& peer) {
  for (const TransferPtr& receive : matcher_.receives_naming(peer.get())) {
    mark_dirty(receive->tag, peer);
  }
  match_all();
}

void Receiver::shut(const Error& error) {
  shut_ = error;
  put_back_.clear();
  has_put_back_ = false;
  for (const TransferPtr& receive : matcher_.receives()) {
    matcher_.remove(*receive);
    transfers_.fail(*receive, error);
  }
  for (const IncomingPtr& message : matcher_.messages()) fail(message, error);
  for (const IncomingPtr& message : std::list(working_)) fail(message, error);
  match_all();
}

// ---- Frames ----

void Receiver::handle(ReceiveState& link, const Frame& frame, std::string& body) {
  if (frame.type == FrameType::kHead) {
    on_head(link, frame, body);
  } else if (frame.type == FrameType::kWithdraw) {
    on_withdraw(link, frame, body);
  } else if (frame.type == FrameType::kStarved) {
    budget_.on_starved(link);
  } else if (frame.flags & kPushed) {
    if (link.importer) link.importer->link->on_data(frame.id);
  } else if (Cursor* cursor = sink(link, frame, 0)) {
    IncomingPtr message = link.offers.at(frame.id);
    if (frame.type == FrameType::kCommit) {
      require(cursor->remaining() == 0, "a commit before the last byte");
      on_commit(message);
    } else if (cursor->remaining() == 0 && (frame.flags & kZeroCopy)) {
      link.framer.post(FrameType::kPull, frame.id, ++message->attempt, message->no_bits());
    }
  }
  match_all();
}

Cursor* Receiver::sink(ReceiveState& link, const Frame& frame, size_t size) {
  Cursor* cursor = nullptr;
  if (frame.flags & kPushed) {
    if (link.importer) cursor = link.importer->link->sink(frame.id);
  } else if (auto found = link.offers.find(frame.id); found != link.offers.end()) {
    Incoming& message = *found->second;
    if (message.stage == Stage::kPulling && message.attempt == frame.arg) cursor = &message.cursor;
  }
  require(!cursor || size <= cursor->remaining(), "more data than was pulled");
  return cursor;
}

void Receiver::on_head(ReceiveState& link, const Frame& frame, std::string& body) {
  note_head(link, frame.id, body);
  std::string& partial = link.partial_head;
  if ((frame.flags & kMore) || !partial.empty()) {
    require(partial.empty() || frame.id == link.partial_id, "interleaved heads");
    require(partial.size() + body.size() <= kMaxHead, "a head is too long");
    partial += body;
    link.partial_id = frame.id;
    if (frame.flags & kMore) return;
  }
  const bool fetched = link.peer->role == Peer::Role::kOwner;
  if (!fetched) {
    // What is still unread on a link that the sender has given up would arrive out of order.
    require(frame.arg >= link.peer->epoch, "a message on a link that it has replaced");
    link.peer->epoch = frame.arg;
    if (partial.empty() && deliver_as_expected(link, body)) return;
  }

  auto message = std::make_shared<Incoming>(std::exchange(partial.empty() ? body : partial, {}));
  message->peer = link.peer;
  message->route = link.route;
  message->id = frame.id;
  message->fetched = fetched;
  if (message->offered_size == 0) {
    message->stage = Stage::kArrived;
  } else {
    require(link.offers.emplace(frame.id, message).second, "a repeated offer");
    message->link = &link;
    message->eager = (frame.flags & kEager) && link.route == Route::kTcp;
    message->sender_is_blocked = frame.flags & kBlocking;
  }

  if (message->fetched) {
    auto fetch = link.fetches.extract(frame.id);
    fetch ? match(message, fetch.mapped()) : finish(message);
    if (message->link) pause_if_eager(*message);
    return;
  }
  matcher_.add(message);
  budget_.on_head(link, message->tag, message->head_size());
  budget_.charge(*message, false);
  if (shut_) return fail(message, *shut_);
  mark_dirty(message->tag, message->peer);
  match_all();
  if (!message->link) return;
  if (!message->receive) await_receive(message);
  pause_if_eager(*message);
}

// If none comes in time, an offer lands early.
void Receiver::await_receive(const IncomingPtr& message) {
  if (message->stage == Stage::kOffered && message->due == kNever)
    budget_.schedule(message, transfers_.now);
}

void Receiver::pause_if_eager(Incoming& message) {
  if (std::exchange(message.eager, false)) message.link->framer.post(FrameType::kPause, message.id);
}

// The shortcut for small messages. If a waiting receive's `into` would have the very same head, up
// to the inline bytes, there is nothing to decode, check or queue.
bool Receiver::deliver_as_expected(ReceiveState& link, std::string& head) {
  const std::string_view tag = Reader(head).text();
  const TransferPtr receive = matcher_.receiver(tag, link.peer.get());
  if (!receive || !receive->has_into() || receive->payload.fence) return false;
  const OutgoingMessage& expected = receive->message;
  if (head.size() != expected.head.size() + expected.size || expected.has_offer() ||
      !head.starts_with(expected.head) || matcher_.first(tag, link.peer.get()) ||
      !unpack_all(head.data() + expected.head.size(), receive->payload.regions)) {
    return false;
  }
  matcher_.remove(*receive);
  budget_.on_head(link, tag, head.size());
  budget_.send_wants(tag, link.peer.get());
  receive->wrote = true;
  receive->peer = link.peer;
  receive->arrival = matcher_.next_arrival();
  receive->head.swap(head);
  transfers_.succeed(*receive, {link.route, expected.size});
  return true;
}

void Receiver::on_commit(const IncomingPtr& message) {
  if (message->cursor.abandoned() || !message->destinations_intact()) {
    return give_back(message, into_moved());
  }
  message->link->framer.post(FrameType::kAck, message->id, 0, encode(message->bytes_by_backend));
  leave_link(*message, std::nullopt);
  set_stage(*message, Stage::kArrived);
  advance(message);
}

void Receiver::on_withdraw(ReceiveState& link, const Frame& frame, std::string_view detail) {
  if (link.importer) link.importer->decline_grant(frame.id);
  if (frame.id == link.partial_id) std::string().swap(link.partial_head);
  if (auto fetch = link.fetches.extract(frame.id)) {
    return transfers_.fail(*fetch.mapped(), fetch_refused(link, Withdrawal(frame.arg), detail));
  }
  auto found = link.offers.find(frame.id);
  if (found == link.offers.end()) return;
  IncomingPtr message = found->second;
  leave_link(*message, std::nullopt);
  message->broken = fetch_refused(link, Withdrawal(frame.arg), detail);
  message->withdrawn = !message->fetched;
  advance(message);
}

bool Receiver::poll() {
  if (matched_offers_ > 0) budget_.note_activity(transfers_.now);
  if (!moving_.empty() && transfers_.now >= next_report_) report_progress();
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
  while (IncomingPtr offer = budget_.next_due(transfers_.now, transfers_.blocked())) {
    pull_early(offer);
    worked = true;
  }
  match_all();
  return worked;
}

// ---- Progress ----

void Receiver::note_head(ReceiveState& link, uint64_t id, std::string_view fragment) {
  if (const auto fetch = link.fetches.find(id); fetch != link.fetches.end()) {
    fetch->second->progressed_at = transfers_.now;
    return;
  }
  Reader in(link.partial_head.empty() ? fragment : link.partial_head);
  if (in.rest().size() < sizeof(uint32_t)) return;
  const auto tag_size = in.get<uint32_t>();
  transfers_.note_received(in.rest().substr(0, tag_size), link.peer.get());
}

void Receiver::report_progress() {
  next_report_ = transfers_.now + kReportInterval + 1us * moving_.size();
  for (Incoming* message : moving_) {
    const uint64_t arrived = std::min(message->arrived(), message->offered_size);
    if (arrived <= message->reported || !message->link) continue;
    message->reported = arrived;
    if (message->receive) message->receive->progressed_at = transfers_.now;
    if (message->fetched) continue;
    transfers_.note_received(message->tag, message->peer.get());
    message->link->framer.post(FrameType::kProgress, message->id, arrived);
  }
}

// ---- Matching ----

// A null peer stands for every lane of the tag.
void Receiver::mark_dirty(std::string_view tag, PeerPtr peer) {
  dirty_.emplace_back(tag, std::move(peer));
}

void Receiver::match_all() {
  while (!dirty_.empty()) {
    auto [tag, peer] = std::move(dirty_.back());
    dirty_.pop_back();
    IncomingPtr message = peer ? matcher_.first(tag, peer.get()) : matcher_.first_from_anyone(tag);
    if (message && !message->receive) {
      if (TransferPtr receive = matcher_.receiver(tag, message->peer.get())) {
        if (!peer) mark_dirty(tag, nullptr);
        matcher_.remove(*receive);
        match(message, receive);
      }
    } else if (!message && peer && peer->lost) {
      while (TransferPtr receive = matcher_.receiver_naming(tag, peer.get())) {
        matcher_.remove(*receive);
        transfers_.fail(*receive, *peer->lost);
      }
    }
    budget_.send_wants(tag, peer.get());
  }
}

void Receiver::match(const IncomingPtr& message, const TransferPtr& receive) {
  message->receive = receive;
  receive->match = message;
  matched_offers_ += message->offered_size > 0;
  matcher_.mark_matched(*message);
  try {
    message->bind(receive->has_into() ? &receive->payload : nullptr, receive->where);
  } catch (const Error& error) {
    return give_back(message, error);
  }
  advance(message);
}

// ---- The stages ----

void Receiver::advance(IncomingPtr message) {
  TransferPtr receive = message->receive;
  bool cancelled = receive && receive->cancellation;
  bool must_stop = message->broken || (cancelled && message->is_in_place());
  if (message->stage == Stage::kPlacing && !message->broken) {
    // Too late to cancel: all of it is here, and only a local copy is left.
  } else if (cancelled && message->fetched && !message->broken) {
    fail(message, *receive->cancellation);
  } else if (must_stop && message->job) {
    message->job->stop();
  } else if (must_stop && message->read) {
    message->read->stop();
  } else if (message->broken) {
    finish(message);
  } else if (cancelled) {
    give_back(message, *receive->cancellation);
  } else if (receive) {
    try {
      if (!is_prepared(message)) return;
      if (message->stage == Stage::kOffered && should_keep_copy(*message)) {
        error_of([&] { land(message, false); });
      }
      if (message->stage == Stage::kOffered) land(message);
      if (message->stage == Stage::kArrived) place(message);
    } catch (const Error& error) {
      if (message->stage == Stage::kOffered) message->clear_destinations();
      give_back(message, error);
    }
  }
}

// If not, advance() is called again once it is.
bool Receiver::is_prepared(const IncomingPtr& message) {
  if (message->prepared || !(message->receive->payload.fence || message->needs_outputs()))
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
      message->clear_destinations();
    }
  };
  message->preparation = prepare_destination(transports_, message->receive, message->output_specs(),
                                             {on_ended, on_overdue});
  budget_.unschedule(*message);
  return false;
}

// A caller that has given up on a receive may reuse `into` before it drops that receive.
bool Receiver::should_keep_copy(const Incoming& message) const {
  const Transfer& receive = *message.receive;
  return receive.in_doubt && !receive.awaited && !transfers_.has_caller(receive) &&
         !message.fetched && !message.from_gpu && budget_.fits(message);
}

void Receiver::land(const IncomingPtr& message, bool allow_in_place) {
  message->choose_destinations(allow_in_place);
  budget_.unschedule(*message);
  budget_.charge(*message, !message->is_in_place());
  if (message->is_in_place()) message->receive->wrote = true;

  message->bytes_by_backend.clear();
  message->read_bytes = message->reported = 0;
  message->link->reads_by_backend || message->needs_lease() ? read(message) : copy_or_pull(message);
}

void Receiver::copy_or_pull(const IncomingPtr& message) {
  if (const ImporterPtr& importer = message->link->importer) importer->decline_grant(message->id);
  std::vector<DirectCopy::Read> reads;
  if (message->link->why_not_direct.empty()) reads = message->direct_reads();
  if (reads.empty()) return pull(message, false);
  start(message, Stage::kCopying,
        std::make_shared<DirectCopy>(message->link->process, std::move(reads)));
}

void Receiver::pull_early(const IncomingPtr& offer) {
  try {
    land(offer);
    transfers_.counters.early_bytes += offer->offered_size;
  } catch (const Error&) {
    offer->clear_destinations();  // no memory for it now; it stays on offer for its receive
  }
}

void Receiver::read(const IncomingPtr& message) {
  ReceiveState& link = *message->link;
  pause_if_eager(*message);
  if (!link.importer) link.add_importer();
  message->read = read_offer(link.importer, message->id, *message, on_read(message));
  ++reading_;
  set_stage(*message, Stage::kReading);
}

OnRead Receiver::on_read(const IncomingPtr& message) {
  return [this, message](ReadOutcome outcome) { end_read(message, std::move(outcome)); };
}

void Receiver::end_read(const IncomingPtr& message, ReadOutcome outcome) {
  message->read_bytes = std::exchange(message->read, nullptr)->moved();
  --reading_;
  std::optional<Error>& error = outcome.error;
  if (message->stage == Stage::kPlacing && !message->broken) {
    if (!error && !into_is_intact(*message)) error = into_moved();
    if (error) set_stage(*message, Stage::kArrived);
    error ? give_back(message, *error) : finish(message);
  } else if (message->broken || (message->receive && message->receive->cancellation)) {
    advance(message);
  } else if (error && outcome.blames_receive && message->is_in_place()) {
    give_back(message, *error);
  } else if (error) {
    message->link->framer.post(FrameType::kDecline, message->id, uint64_t(error->code()),
                               error->what());
    leave_link(*message, std::nullopt);
    fail(message, *error);
  } else {
    message->bytes_by_backend = std::move(outcome.bytes_by_backend);
    message->note_read(outcome.all);
    copy_or_pull(message);
  }
  match_all();
}

void Receiver::pull(const IncomingPtr& message, bool after_direct_copy) {
  auto [bits, cursor] = message->pull(after_direct_copy);
  if (after_direct_copy) {
    for (const DirectCopy::Read& read : message->direct_reads()) {
      transfers_.counters.direct_bytes += read.to.view.size;
    }
  }
  if (!std::exchange(message->eager, false)) {
    message->link->framer.post(FrameType::kPull, message->id, ++message->attempt, bits);
  }
  set_stage(*message, Stage::kPulling);
  message->cursor = std::move(cursor);
}

void Receiver::place(const IncomingPtr& message) {
  std::vector<Placement> placements = message->place();
  message->receive->wrote = true;
  if (should_keep_copy(*message)) error_of([&] { message->keep_copies(placements); });
  if (placements.empty()) return upload(message);
  start(message, Stage::kPlacing, std::make_shared<LocalCopy>(std::move(placements)));
}

void Receiver::upload(const IncomingPtr& message) {
  Uploads uploads = message->take_uploads();
  if (uploads.to.empty()) return finish(message);
  message->read = tx::upload(transports_, std::move(uploads), on_read(message));
  ++reading_;
  set_stage(*message, Stage::kPlacing);
}

void Receiver::start(const IncomingPtr& message, Stage stage, std::shared_ptr<Job> job) {
  set_stage(*message, stage);
  working_.push_back(message);
  copier_.submit(message->job = std::move(job));
}

void Receiver::on_job_ended(const IncomingPtr& message) {
  std::shared_ptr<Job> job = std::move(message->job);
  if (!job->complete()) copier_.forget(*job);
  bool cancelled = message->receive && message->receive->cancellation;
  if (message->broken) {
    finish(message);
  } else if (message->stage == Stage::kPlacing) {
    if (job->complete() && into_is_intact(*message)) return upload(message);
    set_stage(*message, Stage::kArrived);
    give_back(message, into_moved());
  } else if (cancelled) {
    give_back(message, *message->receive->cancellation);
  } else {
    // EFAULT and ESRCH concern this one offer, and its owner will say what became of it.
    int code = job->failure();
    if (code && code != EFAULT && code != ESRCH) {
      message->link->why_not_direct = why_direct_copy_failed(code);
    }
    pull(message, job->complete());
  }
}

// ---- Endings ----

// Fails the taker, and leaves the message for the next receive if that can be done.
void Receiver::give_back(const IncomingPtr& message, Error error) {
  bool landed = message->stage == Stage::kArrived;
  if (message->fetched || (landed && message->consumed_by_placing())) return fail(message, error);
  const bool start_over = message->is_in_place();
  if (start_over) {
    if (message->stage == Stage::kPulling) {
      message->link->framer.post(FrameType::kPause, message->id);
    }
    message->clear_destinations();
    set_stage(*message, Stage::kOffered);
  }
  await_receive(message);
  message->bind(nullptr, OutputLocation::kHost);
  transfers_.fail(*detach_receive(*message), error);
  // Otherwise a caller that polls with a short timeout would start it over for ever.
  const bool given_up =
      error.code() == ErrorCode::kTimeout || error.code() == ErrorCode::kCancelled;
  if (start_over && given_up && budget_.fits(*message)) pull_early(message);
  matcher_.requeue(message);
  mark_dirty(message->tag, message->peer);
}

void Receiver::fail(const IncomingPtr& message, const Error& error) {
  leave_link(*message, FrameType::kDecline);
  message->broken = error;
  message->withdrawn = false;
  advance(message);
}

// The message is delivered, unless it is broken.
void Receiver::finish(const IncomingPtr& message) {
  leave_link(*message, FrameType::kDecline);
  set_stage(*message, Stage::kEnded);
  if (message->broken || message->fetched) message->finish();
  if (message->broken && message->put_back) forget_put_back(*message);
  if (!message->fetched) {
    matcher_.remove(*message);
    budget_.unschedule(*message);
    budget_.discharge(*message);
    mark_dirty(message->tag, message->peer);
  }
  if (!message->receive) return;
  const TransferPtr receive = detach_receive(*message);
  if (!message->withdrawn) {
    receive->peer = message->peer;
    if (message->broken) return transfers_.fail(*receive, *message->broken);
    receive->arrival = message->arrival;
    if (message->put_back) message->delivered_to = receive;
    transfers_.succeed(*receive,
                       BytesByRoute::of(message->route, message->size, message->bytes_by_backend),
                       message->put_back);
  } else if (receive->cancellation) {
    transfers_.fail(*receive, *receive->cancellation);
  } else {
    receive->match = nullptr;
    matcher_.add(receive);
    mark_dirty(receive->tag, receive->peer);
  }
}

TransferPtr Receiver::detach_receive(Incoming& message) {
  if (message.preparation) std::exchange(message.preparation, nullptr)->stop();
  message.prepared = false;
  matched_offers_ -= message.offered_size > 0;
  return std::exchange(message.receive, nullptr);
}

void Receiver::set_stage(Incoming& message, Stage stage) {
  const bool was_moving = Incoming::is_moving(message.stage),
             is_moving = Incoming::is_moving(stage);
  if (is_moving && !was_moving) message.moving_at = moving_.insert(moving_.end(), &message);
  if (was_moving && !is_moving) moving_.erase(message.moving_at);
  pulling_ += (stage == Stage::kPulling) - (message.stage == Stage::kPulling);
  if (message.stage == Stage::kPulling) message.cursor = {};
  message.stage = stage;
}

void Receiver::leave_link(Incoming& message, std::optional<FrameType> last_frame) {
  ReceiveState* link = std::exchange(message.link, nullptr);
  if (!link) return;
  if (link->importer) link->importer->decline_grant(message.id);
  if (last_frame) link->framer.post(*last_frame, message.id);
  link->offers.erase(message.id);
}

}  // namespace tx
