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
  Write(Writes& writes, ReceiveState& link, const Frame& frame)
      : writes(writes), link(&link), id(frame.id), publication(frame.arg) {}

  void advance() override { writes.finish(*this); }
  bool has_failed() const { return !transfer->done && transfer->match && transfer->match->failure; }

  Writes& writes;
  ReceiveState* link;  // null once it has ended
  const uint64_t id, publication;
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
  if (!publications_.accepts(in.get<Secret>(), frame.arg, link.salt)) {
    return refuse(Withdrawal::kWrongKey);
  }
  const auto found = publications_.live.find(frame.arg);
  if (found == publications_.live.end()) return refuse(publications_.why_gone());
  if (!found->second.writable) return refuse(Withdrawal::kReadOnly);
  require(link.open_writes < kMaxWritesOnLink, "too many writes");

  auto write = std::make_shared<Write>(*this, link, frame);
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
  by_publication_[frame.arg].push_back(write);
  ++link.open_writes;
  start_those_whose_turn_it_is(frame.arg);
}

void Writes::start_those_whose_turn_it_is(uint64_t publication) {
  const auto& writes = by_publication_.at(publication);
  if (std::ranges::any_of(writes, &Write::has_failed)) return;
  std::set<const ReceiveState*> links;
  for (const auto& write : writes) {
    if (links.insert(write->link).second && write->transfer->held_back && !write->transfer->done) {
      receiver_.resume(*write->transfer);
    }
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

  const auto entry = by_publication_.find(write.publication);
  std::erase_if(entry->second, [&](const auto& one) { return one.get() == &write; });
  entry->second.empty() ? void(by_publication_.erase(entry))
                        : start_those_whose_turn_it_is(write.publication);
}

void Writes::on_link_closed(const ReceiveState& link) {
  if (link.open_writes == 0) return;
  for (const auto& [publication, writes] : by_publication_) {
    for (const auto& write : writes) {
      if (write->link == &link) write->link = nullptr;
    }
  }
}

void Writes::cancel(uint64_t publication) {
  const auto entry = by_publication_.find(publication);
  if (entry == by_publication_.end()) return;
  for (const auto& write : entry->second) {
    const TransferPtr& transfer = write->transfer;
    if (transfer->done) continue;
    transfer->cancellation = Error(ErrorCode::kTicketExpired, "The ticket has been released.");
    receiver_.cancel(transfer, transfer->match ? nullptr : write->link);
  }
}

}  // namespace tx
