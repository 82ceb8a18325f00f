#include "protocol/sender.h"

#include "protocol/data_connections.h"
#include "protocol/selection.h"
#include "protocol/writes.h"

namespace tx {
namespace {

constexpr size_t kWriteQuota = 1 * MiB;
constexpr size_t kMaxOpenFetches = 1 << 16;  // from one reader
constexpr size_t kMaxWantedTags = 1 << 21;   // more than an endpoint can have receives
// Above this size the round trip for the Pull is negligible, and a paused eager offer would waste
// more.
constexpr uint64_t kLargestEagerOffer = 8 * MiB;
constexpr unsigned kNonEagerOffersAfterPause = 32;
constexpr int64_t kMaxCredit = int64_t(1) << 40;

}  // namespace

void Sender::send(const TransferPtr& transfer) {
  // The fast path for small messages: with nothing ahead of it, the head is written at once.
  const std::string& head = transfer->message.head;
  const Frame frame{FrameType::kHead, 0, uint32_t(head.size()), transfer->id, epoch};
  size_t written = 0;
  if (credit_ > 0 && !transfer->message.has_offer() && head.size() <= kMaxBody && queued_.empty() &&
      !announcing_ && !current_) {
    written = framer_.write_now(frame, head);
  }
  if (written == sizeof frame + head.size()) {
    use_credit(transfer->tag, head.size());
    if (transfer->must_be_delivered()) framer_.require_delivery();
    return transfers_.succeed(*transfer, {route_, transfer->message.size});
  }
  enqueue({.id = transfer->id, .transfer = transfer, .message = std::move(transfer->message)});
  if (written > 0) {
    announce(next_message());
    framer_.skip(written);
  }
}

void Sender::use_credit(const std::string& tag, size_t head_size) {
  credit_ -= cost_of_head(head_size);
  remove_answered_wants(unchecked_, tag);
  remove_answered_wants(wanted_, tag);
}

void Sender::enqueue(Outgoing outgoing) {
  uint64_t id = outgoing.id;
  indexed_up_to_ = std::min(indexed_up_to_, id - 1);
  queued_.emplace_hint(queued_.end(), id, std::make_shared<Outgoing>(std::move(outgoing)));
  mark_dirty();
}

void Sender::cancel(const Transfer& transfer) {
  auto queued = queued_.find(transfer.id);
  OutgoingPtr outgoing = queued != queued_.end() ? queued->second : started_.at(transfer.id);
  if (outgoing->head_ending && !outgoing->message.has_offer()) {
    // It is too late: the head is the whole message, and it is being written.
    if (outgoing->is(TransferKind::kSend)) end(outgoing);
  } else if (outgoing->stage < Stage::kCommitted) {
    withdraw(outgoing, Withdrawal::kCancelled);
  }
}

void Sender::withdraw(uint64_t publication) {
  // Fetches that are still queued will find the publication gone when they are announced.
  resume(publication);
  auto next = by_publication_.lower_bound({publication, 0});
  while (next != by_publication_.end() && next->first == publication) {
    const OutgoingPtr outgoing = started_.at((next++)->second);
    if (outgoing->stage != Stage::kCommitted) withdraw(outgoing, publications_.why_gone());
  }
}

void Sender::resume(uint64_t publication) {
  for (auto next = held_.begin(); next != held_.end();) {
    const auto fetch = next++;
    if (fetch->second->publication != publication || must_wait(*fetch->second)) continue;
    queued_.insert(held_.extract(fetch));
    mark_dirty();
  }
}

bool Sender::must_wait(const Outgoing& fetch) const {
  const auto found = publications_.live.find(fetch.publication);
  return found != publications_.live.end() && found->second.watermark < fetch.watermark.value_or(0);
}

void Sender::fail_all(const Error& error) {
  while (!held_.empty()) end(held_.begin()->second, error);
  while (!queued_.empty()) end(queued_.begin()->second, error);
  while (!started_.empty()) end(started_.begin()->second, error);
}

const OutgoingMessage* Sender::offer(uint64_t id) const {
  auto found = started_.find(id);
  if (found == started_.end() || found->second->stage != Stage::kOffered) return nullptr;
  return &found->second->message;
}

std::string Sender::waiting_for(const Transfer& send, std::string_view peer) const {
  const auto found = started_.find(send.id);
  if (send.kind == TransferKind::kWrite) return concat(peer, " to put its bytes in place");
  if (found == started_.end() && credit_ <= 0) {
    return concat(peer, " to receive this or earlier messages, since no more fit its recv_budget");
  }
  const Stage stage = found == started_.end() ? Stage::kQueued : found->second->stage;
  if (stage == Stage::kOffered && found->second->most_reported == 0) {
    return concat(peer, " to receive it, with tag ", send.tag);
  }
  return concat(peer, stage == Stage::kCommitted ? " to confirm that it has arrived"
                                                 : " to read the rest of its bytes");
}

void Sender::mark_dirty() {
  dirty_ = true;
  framer_.note_output();
}

void Sender::handle(const Frame& frame, std::string_view body) {
  dirty_ = true;
  if (frame.type == FrameType::kFetch) return on_fetch(frame, body);
  if (frame.type == FrameType::kUnmapped) return passed_segments_.clear();
  if (frame.type == FrameType::kCredit) {
    require(frame.arg < uint64_t(kMaxCredit - credit_), "too much credit");
    credit_ += frame.arg;
    if (frame.arg > 0) said_starved_ = false;
    if (frame.id == 0) return;
    unchecked_.clear();
    return wanted_.clear();
  }
  if (frame.type == FrameType::kWant) {
    require(body.size() <= kMaxTag && wanted_.size() < kMaxWantedTags, "too many wanted tags");
    return void(unchecked_.insert(*wanted_.emplace(body).first));
  }

  OutgoingPtr outgoing;
  if (auto found = started_.find(frame.id); found != started_.end()) outgoing = found->second;
  if (auto found = queued_.find(frame.id); found != queued_.end()) outgoing = found->second;
  if (auto found = held_.find(frame.id); found != held_.end()) outgoing = found->second;
  if (!outgoing) return;  // the frame crossed a Withdraw

  if (frame.type == FrameType::kWritten || frame.type == FrameType::kRefused) {
    on_write_ended(outgoing, frame, body);
  } else if (frame.type == FrameType::kDecline && outgoing->is(TransferKind::kWrite)) {
    // The owner says why once it has stopped writing.
  } else if (frame.type == FrameType::kDecline && frame.arg != 0) {
    require(frame.arg <= uint64_t(ErrorCode::kBackendUnavailable), "an unknown fault");
    end(outgoing, Error(ErrorCode(frame.arg), "The receiver could not take the message. ", body));
  } else if (frame.type == FrameType::kDecline) {
    withdraw(outgoing, Withdrawal::kCancelled);
  } else if (frame.type == FrameType::kPull) {
    on_pull(outgoing, frame, body);
  } else if (frame.type == FrameType::kProgress) {
    require(frame.arg <= outgoing->message.offered_size(), "more has arrived than was offered");
    note_progress(*outgoing, outgoing->most_reported, frame.arg);
  } else if (frame.type == FrameType::kAck) {
    require(outgoing->stage == Stage::kCommitted, "an early acknowledgement");
    outgoing->bytes_by_transport =
        decode_bytes_by_transport(body, outgoing->message.offered_size());
    if (outgoing->transfer) transfers_.note_sent(*outgoing->transfer);
    if (data_connections)
      data_connections->note_round_trip(transfers_.now - outgoing->committed_at);
    on_delivered(outgoing);
  } else {
    on_pause(outgoing, frame);
  }
}

void Sender::on_delivered(const OutgoingPtr& outgoing) {
  outgoing->is(TransferKind::kWrite) ? void(outgoing->stage = Stage::kDelivered) : end(outgoing);
}

void Sender::on_write_ended(const OutgoingPtr& outgoing, const Frame& frame,
                            std::string_view body) {
  require(outgoing->is(TransferKind::kWrite), "an answer to no write");
  if (frame.type == FrameType::kWritten && frame.arg == 0) {
    require(outgoing->stage == Stage::kDelivered, "a write ends before its last byte");
    return end(outgoing);
  }
  framer_.post(FrameType::kWithdraw, frame.id);  // for a lease that was granted ahead of its head
  if (frame.type == FrameType::kRefused) {
    return end(outgoing, refusal_of(Withdrawal(frame.arg),
                                    outgoing->transfer->peer->address.redacted(), body));
  }
  require(frame.arg <= uint64_t(ErrorCode::kBadValue), "an unknown fault");
  const bool is_mismatch = ErrorCode(frame.arg) == ErrorCode::kMismatch;
  end(outgoing,
      Error(ErrorCode(frame.arg), is_mismatch ? "" : "The owner could not take the write. ", body));
}

void Sender::on_pause(const OutgoingPtr& outgoing, const Frame& frame) {
  require(outgoing->stage >= Stage::kStreaming && outgoing->stage <= Stage::kCommitted,
          "an unexpected pause");
  if (std::exchange(outgoing->eager, false)) non_eager_offers_ = kNonEagerOffersAfterPause;
  if (frame.arg == kProgressStartsAnew) outgoing->most_written = outgoing->most_reported = 0;
  outgoing->bytes->abandon();
  outgoing->stage = Stage::kOffered;
  if (outgoing->transfer) {
    outgoing->transfer->moved = outgoing->message.inline_size();
    if (outgoing->transfer->cancellation) cancel(*outgoing->transfer);
  } else if (!publications_.live.contains(outgoing->publication)) {
    withdraw(outgoing, publications_.why_gone());  // it was released while the offer was committed
  }
}

void Sender::on_fetch(const Frame& frame, std::string_view body) {
  Reader in(body);
  require(!queued_.contains(frame.id) && !held_.contains(frame.id) && !started_.contains(frame.id),
          "a repeated fetch");
  auto refuse = [&](Withdrawal why) {
    framer_.post(FrameType::kWithdraw, frame.id, uint64_t(why));
  };
  if (!publications_.accepts(in.get<Secret>(), frame.arg, salt_)) {
    refuse(Withdrawal::kWrongKey);
  } else if (queued_.size() + held_.size() + started_.size() >= kMaxOpenFetches ||
             request_bytes_ > kMaxRequest) {
    refuse(Withdrawal::kOverloaded);
  } else {
    Outgoing fetch{.id = frame.id, .transfer = nullptr, .publication = frame.arg};
    if (in.rest().starts_with(kAfter)) {
      in.get<char>();
      fetch.watermark = in.get<uint64_t>();
    }
    fetch.request = in.rest();
    request_bytes_ += fetch.request.size();
    if (!must_wait(fetch)) return enqueue(std::move(fetch));
    held_.emplace(frame.id, std::make_shared<Outgoing>(std::move(fetch)));
  }
}

void Sender::on_pull(const OutgoingPtr& old, const Frame& frame, std::string_view bits) {
  require(old->stage == Stage::kOffered || old->stage == Stage::kSpliced, "an unexpected pull");
  // The framer may still be padding a frame of the last attempt from the old stream, so each
  // attempt gets an Outgoing of its own.
  auto outgoing = std::make_shared<Outgoing>(Outgoing{.id = old->id,
                                                      .transfer = old->transfer,
                                                      .publication = old->publication,
                                                      .watermark = old->watermark,
                                                      .message = std::move(old->message),
                                                      .attempt = frame.arg,
                                                      .most_written = old->most_written,
                                                      .most_reported = old->most_reported});
  old->stage = Stage::kEnded;
  started_[outgoing->id] = outgoing;
  stream(outgoing, outgoing->message.select(bits));
}

bool Sender::write() {
  const uint64_t before = framer_.bytes_written();
  while (has_output() && framer_.bytes_written() - before < kWriteQuota) {
    const size_t unwritten = current_ ? current_->bytes->remaining() : 0;
    bool flushed = framer_.flush();
    if (current_ && current_->bytes->remaining() < unwritten) note_written(*current_);
    if (current_ && !framer_.in_frame()) {
      frame_written(std::exchange(current_, nullptr));
    } else if (flushed) {
      dirty_ = start_frame();
    } else {
      break;
    }
  }
  return framer_.bytes_written() != before;
}

void Sender::note_written(Outgoing& outgoing) {
  if (!outgoing.transfer) return;
  const uint64_t left = outgoing.bytes->remaining(), inlined = outgoing.message.inline_size();
  if (outgoing.stage == Stage::kAnnouncing) {
    outgoing.transfer->moved = inlined - std::min(left, inlined);
    transfers_.note_sent(*outgoing.transfer);
  } else if (outgoing.stage == Stage::kStreaming) {
    note_progress(outgoing, outgoing.most_written, outgoing.message.offered_size() - left);
  }
}

// Bytes that are sent a second time do not count as progress.
void Sender::note_progress(Outgoing& outgoing, uint64_t& most, uint64_t offered_bytes) {
  if (!outgoing.transfer) return;
  uint64_t& moved = outgoing.transfer->moved;
  moved = std::max(moved, outgoing.message.inline_size() + offered_bytes);
  if (offered_bytes <= most) return;
  most = offered_bytes;
  transfers_.note_sent(*outgoing.transfer);
}

// Returns false if there is nothing to write.
bool Sender::start_frame() {
  if (std::exchange(data_next_, false) && start_data()) return true;
  data_next_ = true;
  if (announcing_) {
    start_head_fragment(announcing_);
  } else if (OutgoingPtr next = next_message()) {
    announce(next);
  } else {
    return start_data();
  }
  return true;
}

Sender::OutgoingPtr Sender::next_message() {
  if (queued_.empty()) return nullptr;
  const OutgoingPtr& first = queued_.begin()->second;
  if (first->is(TransferKind::kWrite)) return started_.size() < kWriteWindow ? first : nullptr;
  if (credit_ > 0 || !first->transfer) return first;

  if (!std::exchange(said_starved_, true)) framer_.post(FrameType::kStarved);
  for (auto it = queued_.upper_bound(indexed_up_to_); it != queued_.end(); ++it) {
    const std::string& tag = it->second->transfer->tag;
    by_tag_.emplace(tag, indexed_up_to_ = it->first);
    if (fits_any_tag(tag)) by_tag_.emplace(kAnyTag, it->first);
    if (const auto wanted = wanted_.find(tag); wanted != wanted_.end()) unchecked_.insert(*wanted);
  }
  // The oldest message goes first, so that no message overtakes it without need.
  if (OutgoingPtr oldest = wanted_.contains(kAnyTag) ? first_queued(kAnyTag) : nullptr) {
    return oldest;
  }
  for (; !unchecked_.empty(); unchecked_.erase(unchecked_.begin())) {
    if (OutgoingPtr wanted = first_queued(*unchecked_.begin())) return wanted;
  }
  return nullptr;
}

Sender::OutgoingPtr Sender::first_queued(std::string_view tag) const {
  const auto found = by_tag_.lower_bound({tag, 0});
  return found != by_tag_.end() && found->first == tag ? queued_.at(found->second) : nullptr;
}

// Builds the message that answers a fetch. Returns false if the fetch is refused.
bool Sender::prepare_answer(const OutgoingPtr& outgoing) {
  auto refuse = [&](Withdrawal why, std::string_view detail = {}) {
    withdraw(outgoing, why, detail);
    return false;
  };
  auto found = publications_.live.find(outgoing->publication);
  if (found == publications_.live.end()) return refuse(publications_.why_gone());
  std::optional<Payload> part;
  try {
    if (!outgoing->request.empty()) part = apply_request(found->second, outgoing->request, false);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kMismatch) throw;
    return refuse(Withdrawal::kBadSelection, std::string_view(error.what()).substr(0, kMaxBody));
  }
  const Payload& payload = part ? *part : found->second;
  outgoing->message.describe(payload, "");
  return outgoing->message.fill(payload, true) || refuse(Withdrawal::kMoved);
}

void Sender::announce(const OutgoingPtr& outgoing) {
  if (!outgoing->transfer && !prepare_answer(outgoing)) return;
  std::set<shared::SegmentPtr> segments;
  if (!outgoing->message.locate(route_ == LinkRoute::kShm, segments)) {
    return withdraw(outgoing, Withdrawal::kMoved);
  }
  for (const shared::SegmentPtr& segment : segments) {
    if (passed_segments_.insert(segment->id()).second) {
      framer_.channel().send_descriptor(segment->descriptor());
    }
  }

  started_.emplace(outgoing->id, outgoing);
  if (!outgoing->transfer) by_publication_.emplace(outgoing->publication, outgoing->id);
  dequeue(*outgoing);
  outgoing->stage = Stage::kAnnouncing;
  if (uint64_t size = outgoing->message.offered_size(); should_use_zero_copy(size)) {
    outgoing->eager = !read_by_backend && non_eager_offers_ == 0 && size <= kLargestEagerOffer &&
                      !outgoing->message.needs_lease() && !should_spread(size);
    non_eager_offers_ -= non_eager_offers_ > 0;
  }
  const std::string& head = outgoing->message.head;
  outgoing->bytes = std::make_shared<RegionStream>(std::vector{Region({head.data(), head.size()})});
  announcing_ = outgoing;
  if (outgoing->is(TransferKind::kWrite)) {
    const Ticket& ticket = outgoing->transfer->ticket;
    const WriteHeader header{Publications::proof_of(ticket.owner.secret, salt_),
                             derive(publications_.master_key, outgoing->transfer->peer->text)[0],
                             epoch};
    framer_.post(FrameType::kWrite, outgoing->id, ticket.publication,
                 std::string(bytes_of(header)) + outgoing->transfer->request);
    has_written_ = true;
  }
  if (exporter && outgoing->message.has_offer() &&
      exporter->grant(outgoing->id, outgoing->message)) {
    outgoing->eager = false;
  }
  // Those frames must go first, so after them the head starts in the next turn.
  if (!framer_.has_output()) start_head_fragment(outgoing);
}

void Sender::start_head_fragment(const OutgoingPtr& outgoing) {
  const size_t left = outgoing->bytes->remaining(), size = std::min(left, kMaxBody);
  outgoing->head_ending = size == left;
  if (outgoing->head_ending && outgoing->is(TransferKind::kSend)) {
    use_credit(outgoing->transfer->tag, outgoing->message.head.size());
  }
  uint16_t flags = !outgoing->head_ending ? kMore : outgoing->eager ? kEager : 0;
  if (outgoing->transfer && !outgoing->transfer->detached) flags |= kBlocking;
  framer_.start({FrameType::kHead, flags, uint32_t(size), outgoing->id, epoch,
                 outgoing->bytes->size() - left},
                outgoing->bytes);
  current_ = outgoing;
}

void Sender::frame_written(const OutgoingPtr& outgoing) {
  if (outgoing->stage == Stage::kAnnouncing && outgoing->head_ending) {
    announcing_ = nullptr;
    outgoing->stage = Stage::kOffered;
    std::string().swap(outgoing->message.head);
    if (!outgoing->message.has_offer()) return on_delivered(outgoing);
    if (outgoing->eager) stream(outgoing, outgoing->message.offered());
  } else if (outgoing->stage == Stage::kStreaming) {
    note_written(*outgoing);
    if (outgoing->bytes->abandoned()) return withdraw(outgoing, Withdrawal::kMoved);
    if (outgoing->bytes->remaining() == 0) on_streamed(outgoing);
  }
}

void Sender::withdraw(OutgoingPtr outgoing, Withdrawal why, std::string_view detail) {
  const TransferPtr& transfer = outgoing->transfer;
  if (!transfer || outgoing->stage != Stage::kQueued) {
    framer_.post(FrameType::kWithdraw, outgoing->id, uint64_t(why), detail);
  }
  if (why == Withdrawal::kMoved) {
    end(outgoing, Error(ErrorCode::kOther,
                        "A tensor's storage was resized or moved while it was being "
                        "sent, so the message was withdrawn. Wait for a send to end "
                        "before changing its tensors."));
  } else if (!transfer) {
    end(outgoing, Error(ErrorCode::kCancelled, "The fetch was given up."));
  } else if (transfer->cancellation) {
    end(outgoing, transfer->cancellation);
  } else {
    transfer->peer->closed = true;
    end(outgoing, Error(ErrorCode::kPeerLost, "Lost ", transfer->peer->address.redacted(),
                        ": it closed its endpoint before it had received the message."));
  }
}

void Sender::end(OutgoingPtr outgoing, std::optional<Error> error) {
  if (outgoing->stage == Stage::kQueued) dequeue(*outgoing);
  // Only the caller's tensors are abandoned. A head is the sender's own memory, and a frame of it
  // that has begun must be finished unchanged.
  if (outgoing->stage == Stage::kStreaming) outgoing->bytes->abandon();
  if (outgoing == announcing_) announcing_ = nullptr;
  outgoing->stage = Stage::kEnded;
  started_.erase(outgoing->id);
  by_publication_.erase({outgoing->publication, outgoing->id});
  if (exporter) exporter->withdraw(outgoing->id);
  mark_dirty();

  const auto bytes_by_route =
      BytesByRoute::of(route_, outgoing->message.size, std::move(outgoing->bytes_by_transport));
  if (outgoing->transfer) {
    // A message with no offer ends when it is written, before the peer has it.
    if (!error && !outgoing->message.has_offer() && outgoing->transfer->must_be_delivered()) {
      framer_.require_delivery();
    }
    error ? transfers_.fail(*outgoing->transfer, *error)
          : transfers_.succeed(*outgoing->transfer, bytes_by_route);
  } else if (!error) {
    transfers_.served(history, bytes_by_route);
  }
}

void Sender::dequeue(Outgoing& outgoing) {
  request_bytes_ -= std::exchange(outgoing.request, {}).size();
  if (outgoing.transfer) by_tag_.erase({outgoing.transfer->tag, outgoing.id});
  by_tag_.erase({kAnyTag, outgoing.id});
  held_.erase(outgoing.id);
  queued_.erase(outgoing.id);
}

}  // namespace tx
