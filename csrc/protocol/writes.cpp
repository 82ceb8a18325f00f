#include "protocol/writes.h"

#include "protocol/selection.h"

namespace tx {
namespace {

// A writer keeps within kWriteWindow, but the writes that it has cancelled may be slow to end.
constexpr size_t kMaxWritesOnLink = 64 * kWriteWindow;

void post_refusal(ReceiveState& link, uint64_t id, Withdrawal why, std::string_view detail = {}) {
  link.framer.post(FrameType::kRefused, id, uint64_t(why), detail.substr(0, kMaxBody));
}

}  // namespace

// As a task, it runs once its transfer has ended.
struct Writes::Write final : Task {
  Write(Writes& writes, ReceiveState& link, const Frame& frame, uint64_t writer)
      : writes(writes), link(&link), id(frame.id), publication(frame.arg), writer(writer) {}

  void advance() override { writes.finish(*this); }
  bool has_failed() const {
    return !transfer->done && transfer->match &&
           (transfer->cancellation || transfer->match->failure);
  }

  Writes& writes;
  ReceiveState* link;  // null once it has ended
  const uint64_t id, publication, writer;
  const TransferPtr transfer = std::make_shared<Transfer>(TransferKind::kServedWrite);
  PeerHistoryPtr history;
  std::shared_ptr<void> keep_alive;
};

void Writes::on_write(ReceiveState& link, PeerHistoryPtr history, const Frame& frame,
                      std::string_view body) {
  require(frame.id > link.last_write, "a write out of turn");
  link.last_write = frame.id;
  std::string().swap(link.partial_head);
  auto refuse = [&](Withdrawal why) { post_refusal(link, frame.id, why); };
  Reader in(body);
  const auto header = in.get<WriteHeader>();
  if (!publications_.accepts(header.proof, frame.arg, link.salt)) {
    return refuse(Withdrawal::kWrongKey);
  }
  const auto found = publications_.live.find(frame.arg);
  if (found == publications_.live.end()) return refuse(publications_.why_gone());
  if (!found->second.writable) return refuse(Withdrawal::kReadOnly);
  require(link.open_writes < kMaxWritesOnLink, "too many writes");
  if (!admit_epoch(frame.arg, header)) return refuse(Withdrawal::kCancelled);

  auto write = std::make_shared<Write>(*this, link, frame, header.writer);
  Transfer& transfer = *write->transfer;
  try {
    transfer.payload =
        in.rest().empty() ? found->second : apply_request(found->second, in.rest(), true);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kMismatch) throw;
    return post_refusal(link, frame.id, Withdrawal::kBadSelection, error.what());
  }
  transfer.id = frame.id;
  transfer.payload.writable = true;
  transfer.output_location = OutputLocation::kHost;
  transfer.held_back = true;
  transfer.on_ended = [&scheduler = transports_.scheduler, &task = *write] {
    scheduler.wake(task);
  };
  write->history = std::move(history);
  write->keep_alive = transfer.payload.keep_alive.lock();
  link.fetches.emplace(frame.id, write->transfer);
  by_publication_[frame.arg][header.writer].push_back(write);
  ++link.open_writes;
  start_those_whose_turn_it_is(frame.arg);
}

// Returns false if the writer has replaced that link. If the link is a new one, it stops the writes
// of the older ones.
bool Writes::admit_epoch(uint64_t publication, const WriteHeader& header) {
  uint64_t& newest = newest_epochs_[publication][header.writer];
  if (header.epoch <= newest) return header.epoch == newest;
  newest = header.epoch;
  const auto lanes = by_publication_.find(publication);
  if (lanes == by_publication_.end() || !lanes->second.contains(header.writer)) return true;
  for (const auto& write : lanes->second[header.writer]) stop(*write);
  return true;
}

void Writes::stop(const Write& write) {
  const TransferPtr& transfer = write.transfer;
  if (transfer->done || transfer->cancellation) return;
  transfer->cancellation = Error(ErrorCode::kCancelled, "It was stopped.");
  receiver_.cancel(transfer, transfer->match ? nullptr : write.link);
}

// Only the first write of a lane can be landing.
void Writes::start_those_whose_turn_it_is(uint64_t publication) {
  const auto& lanes = by_publication_.at(publication);
  if (std::ranges::any_of(lanes,
                          [](const auto& lane) { return lane.second.front()->has_failed(); }))
    return;
  for (const auto& [writer, lane] : lanes) {
    Transfer& first = *lane.front()->transfer;
    if (first.held_back && !first.done) receiver_.resume(first);
  }
}

void Writes::finish(Write& write) {
  Transfer& transfer = *write.transfer;
  if (write.link && !transfer.error) {
    write.link->framer.post(FrameType::kWritten, write.id);
  } else if (write.link && !publications_.live.contains(write.publication)) {
    post_refusal(*write.link, write.id, publications_.why_gone());
  } else if (write.link && std::ranges::any_of(transfer.payload.regions, &Region::has_moved)) {
    post_refusal(*write.link, write.id, Withdrawal::kMoved);
  } else if (write.link) {
    write.link->framer.post(FrameType::kWritten, write.id, uint64_t(transfer.error->code()),
                            std::string_view(transfer.error->what()).substr(0, kMaxBody));
  }
  if (write.link) --write.link->open_writes;
  if (!transfer.error)
    transports_.transfers.served_write(write.history.get(), transfer.bytes_by_route);
  for (const Region& region : transfer.payload.regions) {
    if (transfer.wrote && region.version_counter) ++std::atomic_ref(*region.version_counter);
  }
  if (transfer.match) transfer.match->finish();
  transfer.payload.clear();
  write.keep_alive.reset();

  auto& lanes = by_publication_.at(write.publication);
  Lane& lane = lanes.at(write.writer);
  lane.erase(std::ranges::find(lane, &write, &std::shared_ptr<Write>::get));
  if (lane.empty()) lanes.erase(write.writer);
  lanes.empty() ? void(by_publication_.erase(write.publication))
                : start_those_whose_turn_it_is(write.publication);
}

void Writes::on_link_closed(const ReceiveState& link) {
  if (link.open_writes == 0) return;
  for (const auto& [publication, lanes] : by_publication_) {
    for (const auto& [writer, lane] : lanes) {
      for (const auto& write : lane) {
        if (write->link == &link) write->link = nullptr;
      }
    }
  }
}

void Writes::cancel(uint64_t publication) {
  newest_epochs_.erase(publication);
  if (!has_writes_to(publication)) return;
  for (const auto& [writer, lane] : by_publication_[publication]) {
    for (const auto& write : lane) stop(*write);
  }
}

}  // namespace tx
