#include "python/endpoint.h"

#include "protocol/selection.h"
#include "python/arguments.h"
#include "python/platform.h"
#include "python/threads.h"
#include "python/worker.h"

namespace tx {
namespace {

constexpr Duration kShortestDrain = 100ms;  // TCP may hold back an acknowledgement for 40 ms
// The bounds on how long close() waits for the transports. They stop quickly, unless one has a read
// that cannot be stopped.
constexpr Duration kShortestStop = 1s, kLongestStop = 5s;

std::string request_for(nb::handle selection) {
  Payload payload;
  References references;
  flatten(selection[0], Use::kSelect, 0, payload, references);
  std::string request(1, kSelect);
  Writer out(request);
  payload.manifest.encode(out);
  size_t size = sizeof(WriteHeader) + request.size();
  for (nb::handle array : selection[1]) {
    if ((size += sizeof(uint32_t) + bytes_in(array).size()) <= kMaxRequest)
      out.text(bytes_in(array));
  }
  if (size > kMaxRequest) {
    throw Error(ErrorCode::kLimitExceeded, "select takes over ", kMaxRequest / MiB,
                " MiB to describe. Take it in parts.");
  }
  return request;
}

void set_output_device(Operation& receive, nb::handle output_device) {
  receive.transfer->output_location = OutputLocation::kAsSent;
  if (output_device.is_none()) return;
  receive.transfer->output_location =
      OutputLocation(nb::cast<uint8_t>(output_device.attr("location")));
  receive.transfer->output_device = share_with_core(nb::borrow(output_device));
}

nb::dict to_dict(const Counters::ByRoute& bytes) {
  nb::dict named;
  for (size_t i = 0; i < bytes.links.size(); ++i) named[kLinkRouteNames[i]] = bytes.links[i];
  for (const auto& [name, count] : bytes.transports) named[to_str(name)] = count;
  return named;
}

nb::dict to_dict(const Counters& counters) {
  nb::dict named;
  named["messages_sent"] = counters.messages_sent;
  named["messages_received"] = counters.messages_received;
  named["fetches"] = counters.fetches;
  named["fetches_served"] = counters.fetches_served;
  named["writes"] = counters.writes;
  named["writes_served"] = counters.writes_served;
  named["failures"] = counters.failures;
  named["bytes_sent"] = to_dict(counters.bytes_sent);
  named["bytes_received"] = to_dict(counters.bytes_received);
  return named;
}

void add_registration_counters(nb::dict& stats, const RegistrationCounters& counters) {
  stats["cache_hits"] = counters.hits.load();
  stats["cache_misses"] = counters.misses.load();
  stats["cache_evictions"] = counters.evictions.load();
  stats["registered_bytes"] = counters.registered_bytes.load();
  stats["arena_bytes"] = counters.bounce_bytes.load();
  nb::dict staged;
  for (size_t i = 0; i < kStagingNames.size(); ++i)
    staged[kStagingNames[i]] = counters.staged_bytes[i].load();
  stats["staged_bytes"] = staged;
  stats["last_refusal"] = to_str(counters.last_refusal());
}

}  // namespace

// An endpoint is closed before it is dropped, unless it belongs to a fork's parent.
Endpoint::~Endpoint() { drop_publications(); }

void Endpoint::drop_publications() {
  const MayRunPython allowed;
  std::exchange(publications_, {});
}

OperationPtr Endpoint::make_operation(TransferKind kind) {
  OperationPtr spare = std::move(spares_[size_t(kind)]);
  return spare ? spare : std::make_shared<Operation>(session_, kind);
}

// Keeps a finished operation for the next call of its kind. A loop of small calls would otherwise
// spend much of its time allocating the same buffers.
void Endpoint::recycle(OperationPtr finished) {
  if (finished->clear()) spares_[size_t(finished->transfer->kind)] = std::move(finished);
}

// Flattens the value of a send or a write, and builds its head.
void Endpoint::encode(Operation& operation, nb::handle value, Use use) const {
  Transfer& transfer = *operation.transfer;
  flatten(value, use, inline_bytes_, transfer.payload, operation.references);
  auto is_shared_and_pinned = [](const Region& one) { return one.share && one.pinned_by != kHost; };
  if (use == Use::kShare && std::ranges::any_of(transfer.payload.regions, is_shared_and_pinned)) {
    wait_for_pinned_tensors(transfer.payload);
  }
  transfer.message.describe(transfer.payload, transfer.tag);
  if (transfer.message.has_offer()) operation.share_references();
  if (!transfer.message.fill(transfer.payload, false)) throw resized_during_call();
}

OperationPtr Endpoint::make_send(nb::handle value, nb::handle tag, bool share) {
  OperationPtr send = make_operation(TransferKind::kSend);
  send->transfer->tag = encode_tag(tag, false);
  encode(*send, value, share ? Use::kShare : Use::kSend);
  return send;
}

OperationPtr Endpoint::make_write(std::string_view ticket, nb::handle value, nb::handle selection) {
  OperationPtr write = make_operation(TransferKind::kWrite);
  Transfer& transfer = *write->transfer;
  transfer.ticket = Ticket::parse(ticket);
  transfer.tag = std::to_string(transfer.ticket.publication);  // the writes of a ticket are a lane
  if (!selection.is_none()) transfer.request = request_for(selection);
  encode(*write, value, Use::kSend);
  return write;
}

OperationPtr Endpoint::make_receive(nb::handle tag, nb::handle into, nb::handle output_device) {
  OperationPtr receive = make_operation(TransferKind::kReceive);
  Transfer& transfer = *receive->transfer;
  transfer.tag = encode_tag(tag, true);
  set_output_device(*receive, output_device);
  if (!into.is_none()) {
    flatten(into, Use::kInto, inline_bytes_, transfer.payload, receive->references);
    transfer.message.describe(transfer.payload, transfer.tag);
  }
  return receive;
}

OperationPtr Endpoint::make_fetch(std::string_view ticket, nb::handle selection, nb::handle into,
                                  nb::handle output_device) {
  OperationPtr fetch = make_operation(TransferKind::kFetch);
  fetch->transfer->ticket = Ticket::parse(ticket);
  if (!selection.is_none()) fetch->transfer->request = request_for(selection);
  set_output_device(*fetch, output_device);
  if (!into.is_none()) flatten(into, Use::kInto, 0, fetch->transfer->payload, fetch->references);
  return fetch;
}

void Endpoint::send(nb::handle value, nb::handle to, nb::handle tag, bool share,
                    nb::handle timeout) {
  const Deadline deadline = session_->deadline(timeout);
  address_in(to);
  OperationPtr send = make_send(value, tag, share);
  send->run(nb::borrow(to), deadline);
  recycle(std::move(send));
}

nb::object Endpoint::recv(nb::handle source, nb::handle tag, nb::handle into,
                          nb::handle output_device, nb::handle timeout) {
  const Deadline deadline = session_->deadline(timeout);
  OperationPtr receive = make_receive(tag, into, output_device);
  nb::object value = receive->run(sources_in(source), deadline);
  recycle(std::move(receive));
  return value;
}

nb::object Endpoint::recv_from(nb::handle source, nb::handle tag, nb::handle into,
                               nb::handle output_device, nb::handle timeout) {
  const Deadline deadline = session_->deadline(timeout);
  OperationPtr receive = make_receive(tag, into, output_device);
  nb::object value = receive->run(sources_in(source), deadline);
  nb::object message =
      make_message(std::move(value), receive->peer(), decode_tag(receive->transfer->message_tag()));
  recycle(std::move(receive));
  return message;
}

nb::object Endpoint::fetch(std::string_view ticket, nb::handle selection, nb::handle into,
                           nb::handle output_device, nb::handle timeout) {
  const Deadline deadline = session_->deadline(timeout);
  return make_fetch(ticket, selection, into, output_device)->run(nb::none(), deadline);
}

void Endpoint::write(std::string_view ticket, nb::handle value, nb::handle selection,
                     nb::handle timeout) {
  const Deadline deadline = session_->deadline(timeout);
  make_write(ticket, value, selection)->run(nb::none(), deadline);
}

nb::object Endpoint::describe(std::string_view ticket, nb::handle timeout) {
  const Deadline deadline = session_->deadline(timeout);
  OperationPtr fetch = make_fetch(ticket, nb::none(), nb::none(), nb::none());
  fetch->transfer->request = kDescribe;
  return fetch->run(nb::none(), deadline);
}

OperationPtr Endpoint::isend(nb::handle value, nb::handle to, nb::handle tag, bool share) {
  address_in(to);
  OperationPtr send = make_send(value, tag, share);
  send->launch(nb::borrow(to));
  return send;
}

DropGuard Endpoint::irecv(nb::handle source, nb::handle tag, nb::handle into,
                          nb::handle output_device) {
  OperationPtr receive = make_receive(tag, into, output_device);
  receive->launch(sources_in(source));
  return DropGuard(std::move(receive));
}

DropGuard Endpoint::ifetch(std::string_view ticket, nb::handle selection, nb::handle into,
                           nb::handle output_device, std::optional<uint64_t> watermark) {
  OperationPtr fetch = make_fetch(ticket, selection, into, output_device);
  if (watermark) fetch->transfer->request.insert(0, request_after(*watermark));
  fetch->launch(nb::none());
  return DropGuard(std::move(fetch));
}

OperationPtr Endpoint::iwrite(std::string_view ticket, nb::handle value, nb::handle selection) {
  OperationPtr write = make_write(ticket, value, selection);
  write->launch(nb::none());
  return write;
}

std::string Endpoint::publish(nb::handle value, bool copy, bool writable) {
  Publication held;
  Payload payload;
  flatten(value, writable ? Use::kWritable : Use::kPublish, inline_bytes_, payload,
          held.references);
  if (copy) {
    held.snapshot = take_snapshot(payload, held.references);
    held.references = {};
  }
  check_signals();  // any later, Ctrl-C would leave a publication whose ticket nobody has
  auto publication = share_with_core(std::move(held));
  payload.keep_alive = publication;
  Ticket ticket = session_->usable().publish(std::move(payload));
  publications_.emplace(ticket.publication, std::move(publication));
  return ticket.text();
}

void Endpoint::release(std::string_view text, nb::handle timeout) {
  const Deadline deadline = session_->deadline(timeout);
  Engine& engine = session_->usable();
  const Ticket ticket = Ticket::parse(text);
  if (!engine.release(ticket)) wait_for_writes(ticket.publication, deadline);
  const MayRunPython allowed;
  // Dropping a publication can run Python code, so take it out of the map first.
  publications_.extract(ticket.publication);
}

void Endpoint::wait_for_writes(std::optional<uint64_t> publication, const Deadline& deadline) {
  auto wait = [&](Time until) { return engine().wait_for_writes(publication, until); };
  if (wait_interruptibly(deadline, wait)) return;
  throw Error(ErrorCode::kTimeout,
              "The ticket is released, but a write to it cannot be stopped, and may still change "
              "its tensors. Call ",
              publication ? "release" : "close", " again before you reuse them.");
}

void Endpoint::start_worker(nb::object on_events) {
  if (std::exchange(has_worker_, true)) return;
  const auto error = error_of([&] { tx::start_worker(session_, std::move(on_events)); });
  has_worker_ = !error;
  if (error) throw *error;
}

nb::typed<nb::dict, nb::str, nb::any> Endpoint::stats() const {
  const Engine::Status status = session_->usable().status();
  const EndpointCounters& counters = status.counters;
  nb::dict stats = to_dict(counters);
  stats["direct_copy_bytes"] = counters.direct_bytes;
  stats["pulled_early_bytes"] = counters.early_bytes;
  stats["refused_connections"] = counters.refused;
  stats["connections"] = status.links;
  stats["pending_transfers"] = status.pending;
  stats["publications"] = status.publications;
  stats["queued_messages"] = status.queued_messages;
  stats["queued_bytes"] = status.queued_bytes;
  stats["pool_bytes"] = pool::cached_bytes();
  stats["shared_bytes"] = shared::resident_bytes();
  nb::dict peers;
  for (const PeerHistory& history : status.peers) {
    nb::dict peer = to_dict(history.counters);
    peer["connections"] = history.links;
    peer["link"] = history.route ? nb::cast(name_of(*history.route)) : nb::none();
    peers[to_str(history.name)] = peer;
  }
  stats["peers"] = peers;
  add_registration_counters(stats, session_->usable().registration_counters());
  return stats;
}

std::vector<std::tuple<int, nb::str>> Endpoint::take_new_events() {
  std::vector<std::tuple<int, nb::str>> events;
  if (session_->engine->inherited()) return events;
  for (const Event& event : engine().take_new_events())
    events.emplace_back(event.level, to_str(event.text));
  return events;
}

nb::typed<nb::list, nb::typed<nb::dict, nb::str, nb::any>> Endpoint::pending() const {
  constexpr std::array kKindNames = {"send",  "recv",    "fetch",  "write",
                                     "write", "connect", "connect"};
  nb::list all;
  for (const Engine::Pending& transfer : engine().pending()) {
    nb::dict one;
    const auto& [moved, size] = transfer.bytes;
    one["kind"] = kKindNames[size_t(transfer.kind)];
    one["peer"] = transfer.peer ? to_str(*transfer.peer) : nb::none();
    one["tag"] = transfer.tag ? decode_tag(*transfer.tag) : nb::none();
    one["bytes"] = size ? nb::cast(*size) : nb::none();
    one["moved"] = moved;
    one["seconds"] = std::chrono::duration<double>(transfer.age).count();
    one["waiting_for"] = to_str(transfer.waiting_for);
    all.append(one);
  }
  return all;
}

// Runs a connect or a probe. `peer` is an address, or the text of a ticket.
TransferPtr Endpoint::reach(TransferKind kind, nb::handle peer, nb::handle timeout) {
  const OperationPtr operation = make_operation(kind);
  const bool is_ticket = Ticket::resembles(address_in(peer));
  if (is_ticket) operation->transfer->ticket = Ticket::parse(address_in(peer));
  operation->run(is_ticket ? nb::none() : nb::borrow(peer), session_->deadline(timeout));
  return operation->transfer;
}

std::tuple<std::string, std::string, std::string, std::vector<RouteReport>> Endpoint::probe(
    nb::handle peer, nb::handle timeout) {
  const TransferPtr probe = reach(TransferKind::kProbe, peer, timeout);
  const LinkReport& report = probe->report;
  return {name_of(probe->bytes_by_route.route), report.why_not_shm, report.why_not_direct,
          report.routes};
}

std::string Endpoint::start_backend(std::string route, nb::handle timeout) {
  const RunningTransportPtr running = engine().start_transport({std::move(route)});
  std::optional<std::string> failure;
  wait_interruptibly(Deadline(timeout),
                     [&](Time until) { return bool(failure = engine().wait(running, until)); });
  return failure.value_or("it did not start in time");
}

void Endpoint::stop_unused_transports(nb::handle timeout) {
  const Time deadline = Deadline(timeout).at();
  WithoutGil released;
  if (!session_->engine->inherited()) engine().stop_unused_transports(deadline);
}

void Endpoint::close(nb::handle timeout) {
  Deadline deadline = session_->deadline(timeout);
  deadline.allow_at_least(kShortestDrain);
  Engine& engine = *session_->engine;
  if (engine.inherited()) return;
  if (!engine.begin_closing()) return wait_for_writes(std::nullopt, deadline);

  std::map<uint64_t, TransferPtr> sends;
  for (const auto& [id, operation] : session_->unsettled) {
    const TransferPtr& transfer = operation->transfer;
    if (transfer->must_be_delivered() && !transfer->done) sends.emplace(id, transfer);
  }
  auto finish = [&] {
    std::string undelivered;
    {
      WithoutGil released;
      const Time now = Clock::now();
      undelivered =
          engine.finish_closing(std::clamp(deadline.at(), now + kShortestStop, now + kLongestStop));
    }
    drop_publications();
    for (const auto& [id, operation] : std::unordered_map(session_->unsettled)) {
      if (operation->transfer->done) operation->settle();
    }
    return undelivered;
  };
  try {
    wait_interruptibly(deadline, [&](Time until) {
      Time progressed_at;
      const bool drained = engine.drain(until, progressed_at);
      deadline.note_progress(progressed_at);
      return drained;
    });
  } catch (...) {
    deadline = Time();
    finish();
    throw;
  }
  if (std::string undelivered = finish(); !undelivered.empty()) {
    uint64_t moved = 0, size = 0;
    for (const auto& [id, send] : sends) {
      moved += send->error ? send->moved : 0;
      size += send->error ? send->message.size : 0;
    }
    throw Error(ErrorCode::kTimeout, "The endpoint closed at its deadline, when ", undelivered, ".",
                size ? concat(" ", moved, " of their ", size, " bytes had moved.") : "");
  }
  for (const auto& [id, send] : sends) {
    if (!send->error || send->cancellation || send->peer->closed) continue;
    throw Error(send->error->code(), "The endpoint closed, but ",
                send->kind == TransferKind::kWrite
                    ? "could not deliver a write"
                    : "could not deliver the send with tag " + send->tag,
                ". ", send->error->what());
  }
}

}  // namespace tx
