#include "engine/engine.h"

namespace tx {
namespace {

constexpr size_t kMaxPending = 1 << 20;
constexpr Duration kTrimInterval = 1s;
constexpr Duration kDrainPoll = 1ms;  // no event says that a socket's last byte has gone
// Ended transfers are reported in batches, so that the worker thread seldom takes the GIL.
constexpr Duration kUnclaimedDelay = 10ms;
// How often a thread that spins on rings asks epoll. Only epoll reports new peers, dead peers, and
// the frames of idle links.
constexpr Duration kEventInterval = 250us, kEventIntervalWithIdleLinks = 20us;
constexpr Duration kServingInterval = 5ms;

Error closed() { return Error(ErrorCode::kClosed, "The endpoint is closed."); }

}  // namespace

Engine::Engine(const Options& options, std::unique_ptr<Platform> platform)
    : platform_(std::move(platform)),
      transports_(options.profile, *platform_, transfers_),
      receiver_(transports_, progress_.copier(), options.recv_budget) {
  connections_.emplace(options, progress_.poller(), receiver_, writes_, transports_, publications_);
  address_ = connections_->address();
  transports_.scheduler.completions->set_wakeup([this] { progress_.interrupt(); });
}

Engine::~Engine() {
  begin_closing();
  finish_closing(kNever);
}

// Runs the tasks and writes the frames that a call has made ready, without waiting for a poll.
void Engine::follow_up() {
  if (transports_.scheduler.has_ready_tasks()) {
    transports_.scheduler.set_time(Clock::now());
    transports_.run();
  }
  connections_->write();
}

template <class Condition>
bool Engine::drive_until(Progress::Lock& lock, Time deadline, Condition condition) {
  const auto entry = conditions_.emplace(conditions_.end(), condition, condition());
  while (!entry->second && !stopped_ && Clock::now() < deadline) {
    progress_.wait(lock, entry->second, std::min(deadline, Clock::now() + kTrimInterval), true);
  }
  conditions_.erase(entry);
  return condition();
}

void Engine::check_open() const {
  if (state_ != State::kOpen) throw closed();
}

void Engine::start(const TransferPtr& transfer, std::span<const std::string_view> peers,
                   bool detached) {
  Progress::Lock lock = progress_.lock();
  check_open();
  if (transfers_.unfinished().size() >= kMaxPending) {
    throw Error(ErrorCode::kLimitExceeded, "This endpoint has ", kMaxPending,
                " unfinished transfers, which is the limit. Wait for some of them first.");
  }
  if (peers.size() == 1) {
    if (!transfer->moves_tensors()) transfer->peer = connections_->known_publisher(peers.front());
    if (!transfer->peer) transfer->peer = connections_->peer(peers.front());
  } else {
    for (std::string_view peer : peers) transfer->members.push_back(connections_->peer(peer));
  }
  if (transfer->ticket.owner.id) transfer->peer = connections_->publisher(transfer->ticket);
  transfers_.open(*transfer);
  transfer->detached = detached;
  transfer->started_at = coarse_now();
  const long owners = transfer.use_count();
  if (const std::optional<Error> error = error_of([&] { connections_->start(transfer); })) {
    // A transfer that nothing has queued would never end, and the table would outlive it.
    if (transfer->done || transfer.use_count() > owners) throw *error;
    transfers_.fail(*transfer, transfer->peer && error->code() == ErrorCode::kPeerLost
                                   ? error_about("Lost", transfer->history()->name, *error)
                                   : *error);
  }
  follow_up();
  // A receive that has not matched yet is usually waited for at once, so it wakes no thread.
  bool under_way = transfer->kind != TransferKind::kReceive || transfer->match;
  progress_.after_call(detached && under_way && !transfer->done);
}

std::shared_ptr<Outputs> Engine::wait(Transfer& transfer, Time deadline, Time& progressed_at) {
  Progress::Lock lock = progress_.lock();
  if (stopped_) {
    transfers_.has_unclaimed.wait_until(lock, deadline, [&] { return transfer.done.load(); });
    return nullptr;
  }
  transfers_.blocked_on.push_back(&transfer);
  transfers_.follow(transfer);
  // A sender yields, since the receiver's copy threads may need the core that it would spin on.
  progress_.wait(lock, transfer.needs_caller, deadline, transfer.is_outgoing());
  transfers_.blocked_on.erase(std::ranges::find(transfers_.blocked_on, &transfer));
  if (transfer.done) return nullptr;
  progressed_at = transfer.progressed_at;
  transfer.needs_caller = false;
  return std::move(transfer.outputs_wanted);
}

bool Engine::wait_any(std::span<const Group> groups, Time deadline, Time& progressed_at) {
  Engine& driven = *groups.front().engine;
  Watch watch{&driven.transfers_, driven.transports_.scheduler.completions};
  std::vector<std::list<Blocked>::iterator> entries;
  entries.reserve(groups.size());
  const std::optional<Error> error = error_of([&] {
    for (const auto& [engine, transfers] : groups) {
      Progress::Lock lock = engine->progress_.lock();
      const bool sends = std::ranges::count(transfers, TransferKind::kSend, &Transfer::kind);
      std::list<Blocked>& blocked = engine->transfers_.blocked_on_any;
      // A Publisher's threads wait all the time, which says nothing about the application.
      const bool is_library = is_best_effort(transfers.front()->tag);
      entries.push_back(blocked.insert(blocked.end(), is_library ? Blocked::kNo
                                                      : sends    ? Blocked::kOnSend
                                                                 : Blocked::kOnReceive));
      engine->transfers_.watch(transfers, watch);
      if (engine != &driven) engine->progress_.after_call(true);
    }
    Progress::Lock lock = driven.progress_.lock();
    if (watch.fired || driven.stopped_) return;
    driven.progress_.wait(lock, watch.fired, deadline, *entries.front() == Blocked::kOnSend);
  });
  for (size_t i = 0; i < entries.size(); ++i) {
    const auto& [engine, transfers] = groups[i];
    Progress::Lock lock = engine->progress_.lock();
    engine->transfers_.blocked_on_any.erase(entries[i]);
    progressed_at = std::max(progressed_at, engine->transfers_.unwatch(transfers, watch));
  }
  if (error) throw *error;
  return watch.fired;
}

void Engine::stop_waiting(Transfer& transfer) {
  Progress::Lock lock = progress_.lock();
  transfers_.unfollow(transfer);
  transfer.collection_in_doubt = true;
}

void Engine::delegate(std::shared_ptr<Outputs> outputs) {
  Progress::Lock lock = progress_.lock();
  if (!outputs->done()) platform_->make_outputs(std::move(outputs));
}

void Engine::cancel(const TransferPtr& transfer, Error why) {
  Progress::Lock lock = progress_.lock();
  if (transfer->done || transfer->cancellation || state_ >= State::kStopping) return;
  transfer->cancellation = std::move(why);
  connections_->cancel(transfer);
  follow_up();
  progress_.after_call(!transfer->done);
}

void Engine::put_back(Transfer& receive, Error why) {
  Progress::Lock lock = progress_.lock();
  check_open();
  receiver_.put_back(receive, std::move(why));
  follow_up();
  progress_.after_call(receiver_.copying() || receiver_.reading());
}

void Engine::match_again(const TransferPtr& receive) {
  Progress::Lock lock = progress_.lock();
  check_open();
  receiver_.match_again(receive);
  follow_up();
  progress_.after_call(receiver_.copying() || receiver_.reading());
}

bool Engine::overtakes(const Transfer& receive) {
  if (!receiver_.has_put_back()) return false;
  Progress::Lock lock = progress_.lock();
  return receiver_.overtakes(receive);
}

void Engine::collect(const Transfer& receive) {
  if (!receiver_.has_put_back()) return;
  Progress::Lock lock = progress_.lock();
  receiver_.collect(receive);
}

bool Engine::fits_budget(const Incoming& message) {
  Progress::Lock lock = progress_.lock();
  return receiver_.fits_budget(message);
}

void Engine::note_kept_message(const Transfer& receive, const Error& why) {
  Progress::Lock lock = progress_.lock();
  transfers_.note(receive.history(), Event::kWarning, "A message with tag ", receive.tag,
                  " could not be left for the next receive. ", why.what());
}

bool Engine::is_open() {
  if (inherited()) return false;
  Progress::Lock lock = progress_.lock();
  return state_ == State::kOpen;
}

void Engine::detach(Transfer& transfer, bool awaited) {
  Progress::Lock lock = progress_.lock();
  if (transfer.done) return;
  transfer.detached = true;
  if (awaited && !std::exchange(transfer.awaited, true)) ++transfers_.awaited;
  progress_.after_call(true);
}

std::optional<std::vector<uint64_t>> Engine::take_unclaimed() {
  Progress::Lock lock = progress_.lock();
  auto over = [&] { return state_ == State::kClosed && transfers_.unfinished().empty(); };
  transfers_.has_unclaimed.wait(lock, [&] {
    return over() || !transfers_.unclaimed.empty() || transfers_.event_log.has_new_events();
  });
  transfers_.has_unclaimed.wait_for(lock, kUnclaimedDelay,
                                    [&] { return over() || transfers_.unclaimed_urgently; });
  transfers_.unclaimed_urgently = false;
  if (over() && transfers_.unclaimed.empty()) return std::nullopt;
  return std::exchange(transfers_.unclaimed, {});
}

Ticket Engine::publish(Payload payload) {
  Progress::Lock lock = progress_.lock();
  check_open();
  Ticket ticket{address_, ++publications_.last_id};
  ticket.owner.secret = publications_.key_of(ticket.publication);
  publications_.live.emplace(ticket.publication, std::move(payload));
  return ticket;
}

bool Engine::release(const Ticket& ticket) {
  if (ticket.owner.id != address_.id) {
    throw Error(ErrorCode::kBadValue,
                "Only a ticket's owner can release it, and this one belongs to ",
                ticket.owner.redacted(), ".");
  }
  if (!same_secret(ticket.owner.secret, publications_.key_of(ticket.publication))) {
    throw Error(ErrorCode::kBadValue, "This endpoint did not issue this ticket, or it is damaged.");
  }
  Progress::Lock lock = progress_.lock();
  if (publications_.live.erase(ticket.publication)) {
    connections_->withdraw(ticket.publication);
    follow_up();
    progress_.after_call(false);
  }
  return !writes_.has_writes_to(ticket.publication);
}

void Engine::raise_watermark(const Ticket& ticket, uint64_t watermark) {
  Progress::Lock lock = progress_.lock();
  if (ticket.owner.id != address_.id) return;
  if (!publications_.raise_watermark(ticket.publication, watermark)) return;
  connections_->resume_fetches(ticket.publication);
  progress_.after_call(false);
}

bool Engine::wait_for_writes(std::optional<uint64_t> publication, Time deadline) {
  Progress::Lock lock = progress_.lock();
  return drive_until(lock, deadline, [&] {
    return publication ? !writes_.has_writes_to(*publication) : writes_.empty();
  });
}

RunningTransportPtr Engine::start_transport(const TransportSpec& spec) {
  Progress::Lock lock = progress_.lock();
  check_open();
  return transports_.start(spec);
}

std::optional<std::string> Engine::wait(const RunningTransportPtr& running, Time deadline) {
  Progress::Lock lock = progress_.lock();
  check_open();
  if (!drive_until(lock, deadline, [&] { return running->has_started_or_failed(); }))
    return std::nullopt;
  return running->failure().value_or("");
}

void Engine::stop_unused_transports(Time deadline) {
  Progress::Lock lock = progress_.lock();
  if (state_ != State::kOpen || transports_.open_links > 0) return;
  transports_.stop_unused_transports();
  drive_until(lock, deadline, [&] { return transports_.scheduler.idle(); });
}

bool Engine::waits_for_backend(const Transfer& transfer) {
  Progress::Lock lock = progress_.lock();
  return !transfer.done && transfer.match && transfer.match->task;
}

bool Engine::is_placing(const Transfer& transfer) {
  Progress::Lock lock = progress_.lock();
  return !transfer.done && transfer.match && transfer.match->stage == Incoming::Stage::kPlacing;
}

bool Engine::takes_put_back_message(const Transfer& transfer) {
  if (!receiver_.has_put_back()) return false;
  Progress::Lock lock = progress_.lock();
  return transfer.match && transfer.match->put_back;
}

bool Engine::begin_closing() {
  Progress::Lock lock = progress_.lock();
  if (state_ != State::kOpen) return state_ != State::kClosed;
  state_ = State::kDraining;
  publications_.closed = true;
  for (const auto& [id, payload] : publications_.live) connections_->withdraw(id);
  publications_.live.clear();
  connections_->stop_receiving(closed());
  follow_up();
  progress_.after_call(false);
  return true;
}

bool Engine::drain(Time deadline, Time& progressed_at) {
  const std::atomic<bool> never = false;
  Progress::Lock lock = progress_.lock();
  while (state_ < State::kStopping) {
    if (state_ == State::kDraining && transfers_.pending_sends == 0 && writes_.empty()) {
      state_ = State::kByeSent;
      connections_->send_byes();
      connections_->write();
    }
    const Time now = Clock::now();
    if (state_ == State::kByeSent) {
      const size_t before = std::exchange(undelivered_bytes_, connections_->undelivered_bytes());
      if (undelivered_bytes_ == 0) break;
      if (undelivered_bytes_ < before) transfers_.sent_at = now;
    }
    progressed_at = transfers_.sent_at;
    if (now >= deadline) return false;
    progress_.wait(lock, never, now + kDrainPoll, true);
  }
  return true;
}

std::string Engine::finish_closing(Time deadline) {
  Progress::Lock lock = progress_.lock();
  if (state_ >= State::kStopping) {
    transfers_.has_unclaimed.wait(lock, [&] { return state_ == State::kClosed; });
    return undelivered_;
  }
  state_ = State::kStopping;
  if (transfers_.pending_sends) {
    undelivered_ = concat(transfers_.pending_sends, " of its sends had not been received");
  } else if (size_t bytes = connections_->undelivered_bytes()) {
    undelivered_ = concat("its peers had not taken ", bytes, " bytes of what was sent");
  }
  connections_->hang_up(closed());
  connections_.reset();
  transports_.close();
  auto over = [this] { return !receiver_.copying() && writes_.empty() && transports_.stopped(); };
  auto finish = [this, over](Progress::Lock& lock) {
    drive_until(lock, kNever, over);
    stop(lock);
  };
  // A copy that has been stopped ends within one slice, so this wait needs no deadline.
  drive_until(lock, kNever, [this] { return !receiver_.copying(); });
  if (drive_until(lock, deadline, over) || error_of([&] {
        start_thread("tx-closing", [self = shared_from_this(), finish] {
          Progress::Lock lock = self->progress_.lock();
          finish(lock);
        }).detach();
      })) {
    finish(lock);
  }
  if (!writes_.empty())
    undelivered_ = "a backend was still writing a peer's bytes to a publication";
  state_ = State::kClosed;
  transfers_.has_unclaimed.notify_all();
  return undelivered_;
}

void Engine::stop(Progress::Lock& lock) {
  stopped_ = true;
  transports_.scheduler.completions->set_wakeup(nullptr);
  progress_.stop(lock);
  platform_->on_stopped();
  pool_.reset();
  if (!pool::CacheUser::exists()) shared::trim(kNever);
}

bool Engine::poll(std::span<const epoll_event> events, Time now) {
  transfers_.now = now;
  transports_.scheduler.set_time(now);
  bool worked = false;
  if (connections_) {
    for (const epoll_event& event : events) connections_->on_event(event);
    worked = connections_->poll(now);
  }
  worked |= receiver_.poll();
  worked |= transports_.run();
  if (connections_) worked |= connections_->write();
  if (now >= next_trim_) {
    next_trim_ = now + kTrimInterval;
    if (connections_) connections_->trim();
    pool_->trim();
    shared::trim(now - pool::kIdleTime);
  }
  for (auto& [condition, is_met] : conditions_) is_met = condition();
  return worked;
}

bool Engine::progress(Progress::Lock& lock) {
  return transports_.scheduler.progress(lock, progress_.copier());
}

std::optional<Time> Engine::prepare_to_sleep(Time now) {
  const Scheduler& scheduler = transports_.scheduler;
  if (receiver_.copying() || scheduler.has_ready_tasks() || scheduler.next_timer() <= now ||
      (connections_ && !connections_->prepare_to_sleep())) {
    return std::nullopt;
  }
  return std::min({next_trim_, receiver_.next_timer(), scheduler.next_timer(),
                   connections_ ? connections_->next_timer(now) : kNever});
}

Duration Engine::event_interval() const {
  if (!connections_ || connections_->uses_sockets()) return 0s;
  if (connections_->has_data_connections() && streaming()) return 0s;
  return connections_->has_idle_links() ? kEventIntervalWithIdleLinks : kEventInterval;
}

bool Engine::streaming() const {
  // Waking the progress thread would take longer than a small fetch, so while peers' requests come
  // in quick succession, the next one is expected too.
  const bool is_serving = transfers_.now - transfers_.served_before < kServingInterval;
  return is_serving || receiver_.pulling() || receiver_.reading() ||
         (connections_ && connections_->is_streaming());
}

}  // namespace tx
