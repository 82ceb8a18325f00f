// The stages of a message at its receiver, in the order of the table in receiver.h.
#include <algorithm>

#include "protocol/receiver.h"

namespace tx {
namespace {

// Pulling a message ahead saves two round trips, and may cost a local copy, which moves about ten
// bytes in a nanosecond.
constexpr uint64_t kBytesAheadPerNanosecond = 20, kMostBytesAhead = 64 * MiB;
constexpr size_t kMostMessagesAhead = 64;

// Asks the copy or the transport that is writing the message to stop. False if none is.
bool stop_writer(Incoming& message) {
  if (message.job) return message.job->stop(), true;
  if (message.task) return message.task->stop(), true;
  return false;
}

bool is_cancelled(const Incoming& message) {
  return message.receive && message.receive->cancellation;
}

// Placing takes several steps, and a target that an early step has filled may move before the last.
bool into_is_intact(const Incoming& message) {
  return std::ranges::all_of(message.receive->payload.regions, &Region::intact);
}

}  // namespace

// ---- Deciding the next step ----

// Takes the next step after any change to the message or to its receive. A writer that is stopped
// here comes back to the message when it has ended.
void Receiver::advance(IncomingPtr message) {
  if (message->failure) {
    if (!stop_writer(*message)) finish(message);
  } else if (!message->receive) {
    // The message waits for a receive.
  } else if (message->stage == Stage::kPlacing) {
    // It is too late to cancel: every byte is here, and only a local copy is left.
  } else if (is_cancelled(*message)) {
    on_cancelled(message, *message->receive->cancellation);
  } else if (!message->receive->held_back) {
    deliver(message);
  }
}

void Receiver::on_cancelled(const IncomingPtr& message, Error why) {
  if (message->fetched) return fail(message, why);
  // A writer that fills only blocks of the pool can go on, for the next receive.
  if (message->is_in_place() && stop_writer(*message)) return;
  requeue(message, std::move(why));
}

void Receiver::deliver(const IncomingPtr& message) {
  try {
    if (!prepare(message)) return;
    if (message->stage == Stage::kOffered && needs_backup(*message)) {
      error_of([&] { accept_offer(message, false); });  // with no memory for that, go in place
    }
    if (message->stage == Stage::kOffered) accept_offer(message, true);
    if (message->stage == Stage::kArrived) start_placing(message);
  } catch (const Error& error) {
    if (message->stage == Stage::kOffered) message->clear_destinations();
    requeue(message, error);
  }
}

// Returns whether the receive's tensors exist and may be written. If not, it starts a task for
// that, which calls advance() again.
bool Receiver::prepare(const IncomingPtr& message) {
  const bool needs_preparing = message->receive->payload.fence || message->binding.needs_outputs();
  if (!needs_preparing || message->prepared) return true;
  if (message->preparation) return false;
  auto on_ended = [this, message](std::shared_ptr<Outputs> outputs, std::optional<Error> error) {
    message->binding.outputs = std::move(outputs);
    message->prepared = !error;
    error && !message->failure ? requeue(message, *error) : advance(message);
    match_all();
  };
  auto on_overdue = [this, message] {
    // If there is no host memory for the offer, it waits for the GPU after all.
    if (message->stage == Stage::kOffered && error_of([&] { accept_offer(message, false); })) {
      message->clear_destinations();
    }
  };
  message->preparation = prepare_destination(
      transports_, message->receive, message->binding.output_specs(), {on_ended, on_overdue});
  budget_.unschedule(*message);
  return false;
}

// A caller whose wait has timed out may reuse `into`, and then drop the receive. The message can
// then be put back only if it has a copy of its own.
bool Receiver::needs_backup(const Incoming& message) const {
  const Transfer& receive = *message.receive;
  return receive.collection_in_doubt && !receive.awaited && !transfers_.has_caller(receive) &&
         receive.watches.empty() && !message.fetched && !message.from_gpu && budget_.fits(message);
}

// ---- Offered ----

// If no receive comes in time, poll() calls pull_early().
void Receiver::schedule_early_pull(const IncomingPtr& message) {
  if (message->stage == Stage::kOffered && message->due == kNever) {
    budget_.schedule(message, transfers_.now);
  }
}

void Receiver::pull_early(const IncomingPtr& offer) {
  try {
    accept_offer(offer, true);
    transfers_.counters.early_bytes += offer->offered_size;
  } catch (const Error&) {
    offer->clear_destinations();  // there is no memory for it, so it waits for its receive
  }
}

void Receiver::pull_ahead(ReceiveState& link, std::string_view tag) {
  if (link.offers.size() < 2 || link.route != LinkRoute::kTcp || link.reads_by_backend) return;
  IncomingPtr message = matcher_.first(tag, link.peer.get());
  if (!message || !Incoming::is_moving(message->stage)) return;
  const uint64_t most =
      std::min(kBytesAheadPerNanosecond * (link.round_trip / 1ns), kMostBytesAhead);
  uint64_t ahead = message->wanted_size() - message->arrived();
  for (size_t left = kMostMessagesAhead; left > 0 && (message = matcher_.next(*message)); --left) {
    if ((ahead += message->offered_size) > most) return;
    if (message->stage != Stage::kOffered || message->link != &link || message->receive) continue;
    if (message->from_gpu || !budget_.fits(*message)) return;
    if (error_of([&] { accept_offer(message, true); })) return message->clear_destinations();
  }
}

// Chooses where the offered tensors go, and starts to move them.
void Receiver::accept_offer(const IncomingPtr& message, bool allow_in_place) {
  message->choose_destinations(allow_in_place);
  budget_.unschedule(*message);
  budget_.charge(*message, !message->is_in_place());
  if (message->is_checking_ties()) {
    pause_if_eager(*message);
  } else if (message->is_in_place()) {
    message->receive->wrote = true;
  }

  message->bytes_by_transport.clear();
  message->read_bytes = message->reported = 0;
  const bool needs_transport =
      (message->link->reads_by_backend && message->has_bytes_to_move()) || message->needs_lease();
  needs_transport ? start_reading(message) : start_copying(message);
}

// ---- Reading ----

void Receiver::start_reading(const IncomingPtr& message) {
  ReceiveState& link = *message->link;
  pause_if_eager(*message);
  if (!link.importer) link.add_importer();
  message->task = read_offer(link.importer, message->id, *message, task_callback(message));
  ++reading_;
  set_stage(*message, Stage::kReading);
}

void Receiver::on_read_ended(const IncomingPtr& message, ReadOutcome outcome) {
  const std::optional<Error>& error = outcome.error;
  if (is_cancelled(*message)) {
    advance(message);
  } else if (!error) {
    message->bytes_by_transport = std::move(outcome.bytes_by_transport);
    message->note_read(outcome.all);
    start_copying(message);
  } else if (outcome.destination_failed && message->is_in_place()) {
    requeue(message, *error);
  } else {
    message->link->framer.post(FrameType::kDecline, message->id, uint64_t(error->code()),
                               error->what());
    end_offer(*message);
    fail(message, *error);
  }
}

// ---- Copying ----

void Receiver::start_copying(const IncomingPtr& message) {
  ReceiveState& link = *message->link;
  if (link.importer) link.importer->decline_grant(message->id);
  std::vector<DirectCopy::Read> reads = message->direct_reads(link.why_not_direct.empty());
  if (reads.empty()) return start_pulling(message);
  start_job(message, Stage::kCopying, std::make_shared<DirectCopy>(link.process, std::move(reads)));
}

// If the direct copy has failed, the link carries those tensors instead.
void Receiver::on_copy_ended(const IncomingPtr& message, const Job& job) {
  if (is_cancelled(*message)) return requeue(message, *message->receive->cancellation);
  // EFAULT and ESRCH concern only this offer, and its owner will say what became of it.
  const int code = job.failure();
  if (code && code != EFAULT && code != ESRCH) {
    message->link->why_not_direct = why_direct_copy_failed(code);
  }
  if (job.complete()) transfers_.counters.direct_bytes += message->note_copied();
  start_pulling(message);
}

// ---- Pulling ----

void Receiver::start_pulling(const IncomingPtr& message) {
  auto [bits, sink] = message->pull();
  if (!std::exchange(message->eager, false)) post_pull(*message, bits);
  set_stage(*message, Stage::kPulling);
  message->sink = std::move(sink);
}

void Receiver::post_pull(Incoming& message, std::string_view bits) {
  message.link->framer.post(FrameType::kPull, message.id, ++message.attempt, bits);
  message.pulled_at = transfers_.now;
}

void Receiver::on_commit(const IncomingPtr& message) {
  if (message->sink->abandoned() || !message->destinations_intact()) {
    return requeue(message, into_moved());
  }
  if (message->is_checking_ties()) {
    message->link->framer.post(FrameType::kPause, message->id, kProgressStartsAnew);
    return start_job(message, Stage::kComparing, message->digest_round());
  }
  message->link->framer.post(FrameType::kAck, message->id, 0, encode(message->bytes_off_link()));
  if (!is_best_effort(message->tag)) message->link->framer.require_delivery();
  end_offer(*message);
  set_stage(*message, Stage::kArrived);
  advance(message);
}

// ---- Comparing ----

void Receiver::on_compared(const IncomingPtr& message, const Job& job) {
  if (is_cancelled(*message)) return requeue(message, *message->receive->cancellation);
  if (const auto error = error_of([&] { message->end_round(job); }))
    return requeue(message, *error);
  set_stage(*message, Stage::kOffered);
  advance(message);
}

// ---- Placing: the copies on the host, and then those to GPUs ----

void Receiver::start_placing(const IncomingPtr& message) {
  std::vector<Placement> placements = message->place();
  message->receive->wrote = true;
  if (needs_backup(*message)) error_of([&] { message->add_backup_copies(placements); });
  if (placements.empty()) return start_uploads(message);
  start_job(message, Stage::kPlacing, std::make_shared<LocalCopy>(std::move(placements)));
}

void Receiver::start_uploads(const IncomingPtr& message) {
  Uploads uploads = message->take_uploads();
  if (uploads.to.empty()) return finish(message);
  message->task = upload(transports_, std::move(uploads), task_callback(message));
  ++reading_;
  set_stage(*message, Stage::kPlacing);
}

void Receiver::fail_placing(const IncomingPtr& message, const Error& error) {
  set_stage(*message, Stage::kArrived);
  requeue(message, error);
}

// ---- The two kinds of writer: a job of the copier, and a task that uses transports ----

void Receiver::start_job(const IncomingPtr& message, Stage stage, std::shared_ptr<Job> job) {
  set_stage(*message, stage);
  with_jobs_.push_back(message);
  copier_.submit(message->job = std::move(job));
}

void Receiver::on_job_ended(const IncomingPtr& message) {
  const std::shared_ptr<Job> job = std::move(message->job);
  if (!job->complete()) copier_.forget(*job);
  if (message->failure) {
    finish(message);
  } else if (message->stage == Stage::kComparing) {
    on_compared(message, *job);
  } else if (message->stage != Stage::kPlacing) {
    on_copy_ended(message, *job);
  } else if (job->complete() && into_is_intact(*message)) {
    start_uploads(message);
  } else {
    fail_placing(message, into_moved());
  }
}

OnRead Receiver::task_callback(const IncomingPtr& message) {
  return [this, message](ReadOutcome outcome) {
    message->read_bytes = std::exchange(message->task, nullptr)->moved();
    --reading_;
    if (message->failure) {
      advance(message);
    } else if (message->stage != Stage::kPlacing) {
      on_read_ended(message, std::move(outcome));
    } else if (!outcome.error && into_is_intact(*message)) {
      finish(message);
    } else {
      fail_placing(message, outcome.error.value_or(into_moved()));
    }
    match_all();
  };
}

// ---- Ending ----

// Fails the receive, and leaves the message for the next one. A message that cannot serve another
// receive fails too.
void Receiver::requeue(const IncomingPtr& message, Error error) {
  const bool consumed = message->stage == Stage::kArrived && message->consumed_by_placing();
  if (message->fetched || consumed) return fail(message, error);

  const bool start_over = message->is_in_place();
  if (start_over) {
    if (message->stage == Stage::kPulling) {
      message->link->framer.post(FrameType::kPause, message->id);
    }
    message->clear_destinations();
    set_stage(*message, Stage::kOffered);
  }
  schedule_early_pull(message);
  message->binding.clear();
  transfers_.fail(*detach_receive(*message), error);

  // A caller that polls with a short timeout would make the message start over for ever, so it is
  // pulled into blocks, where a timeout does not stop it.
  const bool given_up =
      error.code() == ErrorCode::kTimeout || error.code() == ErrorCode::kCancelled;
  if (start_over && given_up && budget_.fits(*message)) pull_early(message);
  matcher_.requeue(message);
  mark_dirty(message->tag, message->peer);
}

// Fails the message, and its receive if it has one.
void Receiver::fail(const IncomingPtr& message, const Error& error) {
  end_offer(*message, FrameType::kDecline);
  message->failure = error;
  message->withdrawn = false;
  advance(message);
}

// Removes the message, whether it has been delivered or has failed. Nothing may be writing it.
void Receiver::finish(const IncomingPtr& message) {
  end_offer(*message, FrameType::kDecline);
  set_stage(*message, Stage::kEnded);
  if (message->failure || message->fetched) message->finish();  // it cannot be put back
  if (message->failure && message->put_back) forget_put_back(*message);
  if (!message->fetched) {
    matcher_.remove(*message);
    budget_.unschedule(*message);
    budget_.discharge(*message);
    mark_dirty(message->tag, message->peer);
  }
  if (message->receive) finish_receive(message);
}

void Receiver::finish_receive(const IncomingPtr& message) {
  const TransferPtr receive = detach_receive(*message);
  if (message->withdrawn) {
    if (receive->cancellation) return transfers_.fail(*receive, *receive->cancellation);
    receive->match = nullptr;
    return post_again(receive);
  }
  receive->peer = message->peer;
  if (message->failure) return transfers_.fail(*receive, *message->failure);
  receive->arrival = message->arrival;
  if (is_any_tag(receive->tag)) receive->matched_tag = message->tag;
  if (message->put_back) message->delivered_to = receive;
  transfers_.succeed(*receive,
                     BytesByRoute::of(message->route, message->size, message->bytes_off_link()),
                     message->put_back);
}

TransferPtr Receiver::detach_receive(Incoming& message) {
  if (message.preparation) std::exchange(message.preparation, nullptr)->stop();
  message.prepared = false;
  matched_offers_ -= message.offered_size > 0;
  return std::exchange(message.receive, nullptr);
}

void Receiver::set_stage(Incoming& message, Stage stage) {
  const bool was_moving = Incoming::is_moving(message.stage);
  const bool is_moving = Incoming::is_moving(stage);
  if (is_moving && !was_moving) message.moving_at = moving_.insert(moving_.end(), &message);
  if (was_moving && !is_moving) moving_.erase(message.moving_at);
  pulling_ += (stage == Stage::kPulling) - (message.stage == Stage::kPulling);
  if (message.sink) std::exchange(message.sink, nullptr)->abandon();
  message.stage = stage;
}

// Tells the owner to stop the Data that it is sending unasked.
void Receiver::pause_if_eager(Incoming& message) {
  if (std::exchange(message.eager, false)) {
    message.link->framer.post(FrameType::kPause, message.id);
  }
}

// Removes the offer from its link, unless that has been done.
void Receiver::end_offer(Incoming& message, std::optional<FrameType> last_frame) {
  ReceiveState* link = std::exchange(message.link, nullptr);
  if (!link) return;
  if (link->importer) link->importer->decline_grant(message.id);
  if (last_frame) link->framer.post(*last_frame, message.id);
  link->offers.erase(message.id);
}

}  // namespace tx
