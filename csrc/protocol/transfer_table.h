// The bookkeeping of an endpoint's transfers. Each transfer is opened here, and ends in succeed()
// or fail(), which count it and wake whoever must hear of its end. Used under the engine's lock.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <list>

#include "base/request.h"
#include "protocol/transfer.h"

namespace tx {

struct EndpointCounters : Counters {
  uint64_t direct_bytes = 0;  // bytes received by the direct copy
  uint64_t early_bytes = 0;   // bytes pulled before a receive had matched them
  uint64_t refused = 0;       // connections that never completed the handshake
};

enum class Blocked { kNo, kOnReceive, kOnSend };

class TransferTable;

// A thread's wait for the first of several transfers, which may belong to several endpoints. The
// thread drives one of those endpoints, and the others wake it.
struct Watch {
  const TransferTable* driven;
  std::shared_ptr<CompletionQueue> wakeup;  // the driven endpoint's
  std::atomic<bool> fired = false;
};

class TransferTable {
 public:
  void open(Transfer& transfer) {
    transfer.id = ++last_id_;
    transfer.from_anyone = !transfer.peer;
    add_unfinished(transfer);
    pending_sends += transfer.must_be_delivered();
  }

  // Makes a receive that has ended wait for a message again.
  void reopen(Transfer& receive) {
    add_unfinished(receive);
    if (receive.from_anyone) receive.peer = nullptr;
    receive.match = nullptr;
    receive.error.reset();
    receive.awaited = receive.needs_caller = receive.done = false;
  }

  // `counted_before` is true for a message that was put back, and is delivered a second time.
  void succeed(Transfer& transfer, BytesByRoute bytes_by_route, bool counted_before = false) {
    count(transfer.history(), [&](Counters& counters) {
      if (counted_before || transfer.kind == TransferKind::kServedWrite) return;
      (transfer.is_outgoing() ? counters.bytes_sent : counters.bytes_received).add(bytes_by_route);
      counters.messages_sent += transfer.kind == TransferKind::kSend;
      counters.writes += transfer.kind == TransferKind::kWrite;
      counters.messages_received += transfer.kind == TransferKind::kReceive;
      counters.fetches += transfer.kind == TransferKind::kFetch;
    });
    transfer.bytes_by_route = std::move(bytes_by_route);
    close(transfer);
  }

  void fail(Transfer& transfer, Error error) {
    set_error(transfer, std::move(error));
    close(transfer);
  }

  // Fails a transfer that has ended already, such as a receive that puts its message back.
  void set_error(Transfer& transfer, Error error) {
    transfer.error = std::move(error);
    transfer.match = nullptr;
    if (transfer.kind == TransferKind::kServedWrite) return;
    count(transfer.history(), [](Counters& counters) { ++counters.failures; });
  }

  // While a transfer is followed, its `progressed_at` is the last time that new bytes moved, its
  // own or those of a transfer ahead of it in its lane. The endpoint's timeout counts from then.
  // Only transfers that a thread waits for are followed.
  void follow(Transfer& transfer) {
    if (transfer.followed_at || transfer.done) return;
    followed_.push_back(&transfer);
    transfer.followed_at = followed_.size() - 1;
  }

  void unfollow(Transfer& transfer) {
    if (!transfer.followed_at) return;
    (followed_[*transfer.followed_at] = followed_.back())->followed_at = transfer.followed_at;
    followed_.pop_back();
    transfer.followed_at.reset();
  }

  // Follows the transfers until unwatch(), and fires the watch when one of them has ended.
  void watch(std::span<Transfer* const> transfers, Watch& watch) {
    for (Transfer* transfer : transfers) {
      transfer->done ? void(watch.fired = true) : transfer->watches.push_back(&watch);
      follow(*transfer);
    }
  }

  // Returns the last progress of any of the transfers.
  Time unwatch(std::span<Transfer* const> transfers, Watch& watch) {
    Time progressed_at;
    for (Transfer* transfer : transfers) {
      if (transfer->done) continue;
      progressed_at = std::max(progressed_at, transfer->progressed_at);
      std::erase(transfer->watches, &watch);
      if (transfer->watches.empty() && !std::ranges::count(blocked_on, transfer))
        unfollow(*transfer);
    }
    return progressed_at;
  }

  // Records progress for the send, and for the sends behind it in its lane. A write is
  // ahead of all the later writes on its link.
  void note_sent(const Transfer& send) {
    sent_at = now;
    for (Transfer* other : followed_) {
      if (other->is_outgoing() && other->link == send.link && other->id >= send.id &&
          (other->tag == send.tag || send.kind == TransferKind::kWrite)) {
        other->progressed_at = now;
      }
    }
  }

  // Records progress for each unmatched receive that could get the next message of this lane.
  void note_received(std::string_view tag, const Peer* peer) {
    for (Transfer* other : followed_) {
      if (other->kind == TransferKind::kReceive && !other->match && other->accepts(tag, peer)) {
        other->progressed_at = now;
      }
    }
  }

  // Counts a fetch of one of this endpoint's publications.
  void served(PeerHistory* reader, const BytesByRoute& bytes_by_route) {
    note_served();
    count(reader, [&](Counters& counters) {
      ++counters.fetches_served;
      counters.bytes_sent.add(bytes_by_route);
    });
  }

  void served_write(PeerHistory* writer, const BytesByRoute& bytes_by_route) {
    note_served();
    count(writer, [&](Counters& counters) {
      ++counters.writes_served;
      counters.bytes_received.add(bytes_by_route);
    });
  }

  // Adds an event to the log. If memory has run out, only that event is lost.
  template <class... Parts>
  void note(PeerHistory* history, Event::Level level, const Parts&... parts) noexcept {
    try {
      if (event_log.note(history, {level, concat(parts...)})) has_unclaimed.notify_all();
    } catch (const std::bad_alloc&) {
    }
  }

  // Says whether a thread of the application is blocked, and so cannot be about to post a receive.
  // A blocked send takes precedence.
  Blocked blocked() const {
    Blocked blocked = blocked_on_any.empty() ? Blocked::kNo : std::ranges::max(blocked_on_any);
    for (const Transfer* transfer : blocked_on) {
      if (transfer->done) continue;
      if (transfer->kind == TransferKind::kSend) return Blocked::kOnSend;
      blocked = std::max(blocked, Blocked::kOnReceive);
    }
    return blocked;
  }

  // Whether a thread waits for the transfer, or is about to.
  bool has_caller(const Transfer& transfer) const {
    return !transfer.detached || std::ranges::count(blocked_on, &transfer);
  }

  // In no particular order.
  const std::vector<Transfer*>& unfinished() const { return unfinished_; }

  Time now;                       // set by the engine at each poll
  Time sent_at;                   // when any send last made progress
  Time served_at, served_before;  // when the last two fetches or writes of peers ended
  EndpointCounters counters;
  EventLog event_log;
  size_t pending_sends = 0;  // with the writes, and without the best-effort sends
  size_t awaited = 0;
  std::vector<const Transfer*> blocked_on;  // one entry for each thread that is blocked
  std::list<Blocked> blocked_on_any;        // likewise, for the threads in wait_any()

  // The ids of detached transfers that have ended with no thread waiting. The worker thread
  // (python/worker.h) takes them, and sleeps on the condition. A new event in the log wakes it too.
  std::vector<uint64_t> unclaimed;
  bool unclaimed_urgently = false;  // an event loop awaits one of them
  std::condition_variable_any has_unclaimed;

 private:
  void note_served() { served_before = std::exchange(served_at, now); }

  template <class Change>
  void count(PeerHistory* history, Change change) {
    change(counters);
    if (history) change(history->counters);
  }

  void add_unfinished(Transfer& transfer) {
    transfer.slot = unfinished_.size();
    unfinished_.push_back(&transfer);
  }

  void close(Transfer& transfer) {
    if (transfer.kind == TransferKind::kServedWrite)
      return transfer.done = true, transfer.on_ended();
    (unfinished_[transfer.slot] = unfinished_.back())->slot = transfer.slot;
    unfinished_.pop_back();
    pending_sends -= transfer.must_be_delivered();
    awaited -= transfer.awaited;
    transfer.link = nullptr;
    unfollow(transfer);
    if (transfer.awaited || !has_caller(transfer)) {
      unclaimed.push_back(transfer.id);
      unclaimed_urgently |= transfer.awaited;
      if (transfer.awaited || unclaimed.size() == 1) has_unclaimed.notify_all();
    }
    for (Watch* watch : transfer.watches) {
      if (!watch->fired.exchange(true) && watch->driven != this) watch->wakeup->wake();
    }
    transfer.watches.clear();
    transfer.needs_caller.store(true, std::memory_order_relaxed);
    transfer.done.store(true, std::memory_order_release);
  }

  uint64_t last_id_ = 0;
  std::vector<Transfer*> unfinished_, followed_;
};

}  // namespace tx
