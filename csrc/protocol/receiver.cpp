// The calls and the frames that reach the receiver.
#include "protocol/receiver.h"

#include "protocol/publications.h"

namespace tx {
namespace {

constexpr Duration kReportInterval = 20ms;
constexpr size_t kJobsPerPoll = 64;  // so that a poll's cost does not grow with the backlog

// A peer passes the descriptor of a segment once, ahead of the first head that names it. Returns
// null, and sets `why_not`, if the segment cannot be mapped.
shared::SegmentPtr find_segment(ReceiveState& link, uint64_t id, std::optional<Error>& why_not) {
  constexpr size_t kMaxSegments = 1024;
  if (const auto known = link.segments.find(id); known != link.segments.end()) return known->second;
  if (why_not) return nullptr;
  for (const Fd& file : link.framer.channel().take_descriptors()) {
    require(link.segments.size() < kMaxSegments, "too many segments");
    const std::optional<Error> error = error_of([&] {
      const shared::SegmentPtr segment = shared::Segment::open(file);
      link.segments.emplace(segment->id(), segment);
    });
    if (error && error->code() == ErrorCode::kPeerLost) throw *error;
    if (error) why_not = error;
  }
  if (link.segments.contains(id)) return link.segments[id];
  if (!why_not) why_not = os_error("accept shared memory", EMFILE);
  return nullptr;
}

// Returns false, with nothing written, if the storage of a target has moved.
bool unpack_all(const char* bytes, const std::vector<Region>& targets) {
  const GlobalFreeGuard guard;
  if (!std::ranges::all_of(targets,
                           [&](const Region& one) { return one.is_intact_under(guard); })) {
    return false;
  }
  for (const Region& target : targets) {
    unpack(reinterpret_cast<const std::byte*>(bytes), target.view, 0, target.view.size);
    bytes += target.view.size;
  }
  return true;
}

}  // namespace

// ---- Calls from the application ----

void Receiver::receive(const TransferPtr& receive) {
  matcher_.add(receive);
  if (!receive->members.empty()) return match_list(receive);
  if (matcher_.message_count() == 0 && !receive->peer) {
    return budget_.send_wants(receive->tag, nullptr);  // there is nothing to match
  }
  mark_dirty(receive->tag, receive->peer);
  match_all();
}

void Receiver::fetch(const TransferPtr& fetch, ReceiveState& link) {
  link.fetches.emplace(fetch->id, fetch);
  const Secret proof = Publications::proof_of(fetch->ticket.owner.secret, link.salt);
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
    unpost(*transfer);
  }
  transfers_.fail(*transfer, *transfer->cancellation);
  match_all();
}

void Receiver::resume(Transfer& write) {
  write.held_back = false;
  if (write.match) advance(write.match);
}

// ---- Links and peers that end ----

void Receiver::close(ReceiveState& link, const Error& error) {
  budget_.close(link);
  for (const auto& [id, fetch] : std::exchange(link.fetches, {})) transfers_.fail(*fetch, error);
  while (!link.offers.empty()) {
    IncomingPtr message = link.offers.begin()->second;
    end_offer(*message);
    message->failure = error;
    advance(message);
  }
  match_all();
}

void Receiver::fail_fetches(ReceiveState& link, const Error& error) {
  for (const auto& [id, fetch] : std::exchange(link.fetches, {})) transfers_.fail(*fetch, error);
  while (!link.offers.empty()) fail(IncomingPtr(link.offers.begin()->second), error);
}

void Receiver::on_lost(const PeerPtr& peer) {
  for (const TransferPtr& receive : matcher_.receives_naming(peer.get())) {
    mark_dirty(receive->tag, peer);
  }
  match_all();
}

void Receiver::on_identified(const Peer& alias) {
  for (const TransferPtr& receive : matcher_.receives_naming(&alias)) {
    unpost(*receive);
    post_again(receive);
  }
  match_all();
}

void Receiver::shut(const Error& error) {
  shut_ = error;
  put_back_.clear();
  has_put_back_ = false;
  for (const TransferPtr& receive : matcher_.receives()) {
    if (receive->done) continue;
    unpost(*receive);
    transfers_.fail(*receive, error);
  }
  for (const IncomingPtr& message : matcher_.messages()) fail(message, error);
  for (const IncomingPtr& message : std::list(with_jobs_)) fail(message, error);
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
  } else if (const RegionStreamPtr stream = sink(link, frame)) {
    IncomingPtr message = link.offers.at(frame.id);
    if (frame.type == FrameType::kCommit) {
      require(stream->remaining() == 0, "a commit before the last byte");
      link.round_trip = std::min(link.round_trip, transfers_.now - message->pulled_at);
      on_commit(message);
    } else {
      // The owner commits a zero-copy send only when it hears that every byte has been read.
      if (stream->remaining() == 0 && (frame.flags & kZeroCopy))
        post_pull(*message, message->empty_pull());
      pull_ahead(link, message->tag);
    }
  }
  match_all();
}

RegionStreamPtr Receiver::sink(ReceiveState& link, const Frame& frame) {
  if (frame.flags & kPushed) return link.importer ? link.importer->link->sink(frame.id) : nullptr;
  const auto found = link.offers.find(frame.id);
  return found != link.offers.end() && found->second->attempt == frame.arg ? found->second->sink
                                                                           : nullptr;
}

void Receiver::on_data_lost(ReceiveState& link) {
  if (link.importer) link.importer->link->on_data_lost();
  for (const auto& [id, message] : link.offers) {
    if (!message->sink || message->sink->remaining() == 0) continue;
    link.framer.post(FrameType::kPause, id, kProgressStartsAnew);
    message->reported = 0;
    start_pulling(message);
  }
}

void Receiver::on_head(ReceiveState& link, const Frame& frame, std::string& body) {
  note_head(link, frame.id, body);
  std::string& partial = link.partial_head;
  if (!link.peer && !link.fetches.contains(frame.id)) {  // its write has been refused
    require(frame.id == link.last_write && frame.id != 0, "a message from a ticket's holder");
    if (link.importer) link.importer->decline_grant(frame.id);
    return std::string().swap(partial);
  }
  if ((frame.flags & kMore) || !partial.empty()) {
    require(partial.empty() || frame.id == link.partial_id, "interleaved heads");
    require(partial.size() + body.size() <= kMaxHead, "a head is too long");
    partial += body;
    link.partial_id = frame.id;
    if (frame.flags & kMore) return;
  }
  const bool fetched = !link.peer || link.peer->role == Peer::Role::kPublisher;
  if (!fetched) {
    // Messages that are still unread on a link that the sender has replaced would be out of order.
    require(frame.arg >= link.peer->epoch, "a message on a link that it has replaced");
    link.peer->epoch = frame.arg;
    if (partial.empty() && deliver_as_expected(link, body)) return;
  }

  std::optional<Error> unmapped;
  auto message = std::make_shared<Incoming>(
      std::exchange(partial.empty() ? body : partial, {}),
      [&](uint64_t segment) { return find_segment(link, segment, unmapped); });
  if (unmapped) link.framer.post(FrameType::kUnmapped);
  if (message->lacks_a_segment()) return refuse_unmapped(link, frame.id, *message, *unmapped);
  message->peer = link.peer;
  message->route = link.route;
  message->id = frame.id;
  message->fetched = fetched;
  if (message->offered_size == 0) {
    message->stage = Stage::kArrived;
  } else {
    require(link.offers.emplace(frame.id, message).second, "a repeated offer");
    message->link = &link;
    message->eager = (frame.flags & kEager) && link.route == LinkRoute::kTcp;
    message->sender_is_blocked = frame.flags & kBlocking;
  }
  fetched ? add_answer(link, message) : add_message(link, message);
}

// A copy would not show the sender's later writes, so the send fails instead.
void Receiver::refuse_unmapped(ReceiveState& link, uint64_t id, const Incoming& message,
                               const Error& why) {
  require(link.peer && link.peer->role == Peer::Role::kMember, "a ticket's link shares memory");
  if (link.importer) link.importer->decline_grant(id);
  link.framer.post(FrameType::kDecline, id, uint64_t(why.code()), why.what());
  budget_.on_head(link, message.tag, message.head_size());
  budget_.send_wants(message.tag, link.peer.get());
  budget_.send_wants(kAnyTag, link.peer.get());
  transfers_.note(link.peer->history.get(), Event::kWarning,
                  "Refused a message with shared tensors. ", why.what());
}

// The answer to a fetch has that fetch's id. If the fetch has been cancelled, it is declined.
void Receiver::add_answer(ReceiveState& link, const IncomingPtr& message) {
  auto fetch = link.fetches.extract(message->id);
  fetch ? match(message, fetch.mapped()) : finish(message);
  if (message->link) pause_if_eager(*message);
}

void Receiver::add_message(ReceiveState& link, const IncomingPtr& message) {
  matcher_.add(message);
  budget_.on_head(link, message->tag, message->head_size());
  budget_.charge(*message, false);
  if (shut_) return fail(message, *shut_);
  mark_dirty(message->tag, message->peer);
  match_all();
  if (!message->link) return;
  pull_ahead(link, message->tag);
  if (!message->receive) schedule_early_pull(message);
  pause_if_eager(*message);
}

// The fast path for small messages. If a waiting receive's `into` would be sent with the very same
// head, apart from the tag and the inline bytes, there is nothing to decode, check or queue.
bool Receiver::deliver_as_expected(ReceiveState& link, std::string& head) {
  Reader in(head);
  const std::string_view tag = in.text(), rest = in.rest();
  const Peer* peer = link.peer.get();
  const TransferPtr receive = matcher_.earliest_receive(tag, peer);
  if (!receive || !receive->has_into() || receive->payload.fence) return false;
  const OutgoingMessage& expected = receive->message;
  const std::string_view manifest = expected.head_after_tag();
  const bool any_tag = is_any_tag(receive->tag);
  if (rest.size() != manifest.size() + expected.size || expected.has_offer() ||
      !rest.starts_with(manifest) || matcher_.first(tag, peer) ||
      (any_tag && (is_any_tag(tag) || tag.size() > kMaxTag || matcher_.first(kAnyTag, peer))) ||
      !unpack_all(rest.data() + manifest.size(), receive->payload.regions)) {
    return false;
  }
  unpost(*receive);
  budget_.on_head(link, tag, head.size());
  budget_.send_wants(tag, peer);
  if (matcher_.has_any_tag_receives()) budget_.send_wants(kAnyTag, peer);
  if (any_tag) receive->matched_tag = tag;
  receive->wrote = true;
  receive->peer = link.peer;
  receive->arrival = matcher_.next_number();
  receive->head.swap(head);
  transfers_.succeed(*receive, {link.route, expected.size});
  return true;
}

void Receiver::on_withdraw(ReceiveState& link, const Frame& frame, std::string_view detail) {
  if (link.importer) link.importer->decline_grant(frame.id);
  if (frame.id == link.partial_id) std::string().swap(link.partial_head);
  const Error why =
      refusal_of(Withdrawal(frame.arg), link.peer ? link.peer->address.redacted() : "", detail);
  if (auto fetch = link.fetches.extract(frame.id)) return transfers_.fail(*fetch.mapped(), why);
  auto found = link.offers.find(frame.id);
  if (found == link.offers.end()) return;
  IncomingPtr message = found->second;
  end_offer(*message);
  message->failure = why;
  message->withdrawn = !message->fetched;
  advance(message);
}

bool Receiver::poll() {
  if (matched_offers_ > 0) budget_.note_activity(transfers_.now);
  if (!moving_.empty() && transfers_.now >= next_report_) report_progress();
  bool worked = false;
  for (size_t left = std::min(with_jobs_.size(), kJobsPerPoll); left > 0; --left) {
    if (!with_jobs_.front()->job->ended()) {
      with_jobs_.splice(with_jobs_.end(), with_jobs_, with_jobs_.begin());
      continue;
    }
    const IncomingPtr message = std::move(with_jobs_.front());
    with_jobs_.pop_front();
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
    if (message->fetched && message->peer) continue;  // no caller waits at a publisher
    if (!message->fetched) transfers_.note_received(message->tag, message->peer.get());
    message->link->framer.post(FrameType::kProgress, message->id, arrived);
  }
}

}  // namespace tx
