// Holds what the applications see against the promises. It knows what was called and which faults
// were dealt, and nothing of the protocol.
#pragma once

#include <deque>
#include <set>

#include "rig.h"
#include "simulation/batch.h"

namespace tx::test {

constexpr int kAnyone = -1;

struct Publication {
  int owner;
  uint64_t serial;
  Batch batch;
  Ticket ticket = {};
  bool released = false;
  bool expired = false;  // by a call of release, and not only by its owner's close
};

// A send, a receive or a fetch.
struct Call {
  uint64_t serial;  // counts the calls and publications of a run
  int node, peer;
  std::optional<Batch> batch = {};  // what is sent, or `into`
  TransferPtr transfer = nullptr;
  bool ended = false;

  uint64_t link = 0;                         // of a send,
  bool offered = false;                      // and whether its end waits for the receiver
  bool received = false;                     // by anyone
  const Publication* publication = nullptr;  // of a fetch,
  bool too_late = false;                     // and whether that had been released already

  TransferKind kind() const { return transfer->kind; }
  bool failed_with(ErrorCode code) const {
    return transfer->error && transfer->error->code() == code;
  }
  bool could_take(const Call& send) const {
    return kind() == TransferKind::kReceive && send.kind() == TransferKind::kSend &&
           send.peer == node && (peer == kAnyone || peer == send.node) &&
           transfer->tag == send.transfer->tag;
  }
};

inline std::ostream& operator<<(std::ostream& out, const Call& call) {
  constexpr std::array kKindNames = {"send", "receive", "fetch"};
  return out << kKindNames[size_t(call.kind())] << " #" << call.serial;
}

class Judge {
 public:
  // Called as each transfer ends, in that order.
  void on_end(Call& call) {
    check(!std::exchange(call.ended, true), "promise 2: ", call, " ends twice");
    if (call.transfer->error) {
      check(explains(call), "promise 1: ", call,
            " fails for no reason: ", call.transfer->error->what());
    } else if (call.kind() != TransferKind::kSend) {
      const uint64_t serial = serial_of(call);
      call.kind() == TransferKind::kFetch ? on_fetched(call, serial) : on_received(call, serial);
    }
    if (call.batch) call.batch->copy_to_blocks();
  }

  // Called when nothing more can happen without another call.
  void at_rest(const std::set<int>& with_room) const {
    for (const Call& call : calls) {
      if (call.ended) continue;
      check(!call.transfer->cancellation, "promise 4: ", call, " is cancelled, and never ends");
      check(call.kind() != TransferKind::kFetch, "promise 4: ", call, " never ends");
      if (call.kind() == TransferKind::kSend) {
        check(!with_room.contains(call.peer) && !closed.contains(call.peer), "promise 4: ", call,
              " never ends, though its receiver has room for it, or has closed");
        continue;
      }
      check(!closed.contains(call.node) && !dead.contains(call.peer), "promise 4: ", call,
            " goes on waiting, though one of its ends is gone");
      for (const Call& send : calls) {
        check(!call.could_take(send) || !due(send), "promise 4: ", call, " never gets ", send);
      }
    }
  }

  // Called when every call has ended.
  void finally() const {
    for (const Call& call : calls) {
      const bool withdrawn =
          call.failed_with(ErrorCode::kCancelled) || call.failed_with(ErrorCode::kTimeout);
      check(!call.received || !withdrawn, "promise 2: ", call, " was withdrawn, and arrived");
      if (call.kind() == TransferKind::kSend || call.transfer->error || call.batch) continue;
      check(Batch::serial_in(*call.transfer->match), "promise 3: ", call, "'s result has changed");
    }
  }

  // A transport may go on reading the source of a withdrawn send, but only under a lease.
  void on_source_read(uintptr_t address, bool leases_may_expire) const {
    for (const Call& call : calls) {
      if (!call.ended || !call.batch || !call.batch->references(address)) continue;
      check(leases_may_expire || !call.batch->is_freed(), "promise 3: ", call,
            "'s memory is read after its free");
      check(leases_may_expire || call.transfer->error, "promise 3: ", call,
            "'s memory is read after its success");
    }
  }

  std::deque<Call> calls;

  // The faults.
  std::set<int> closed, dead;
  std::set<uint64_t> cut_links;
  std::set<std::pair<int, int>> cut_between;  // in both orders
  bool routes_may_run_out = false;
  bool any_put_back = false;

 private:
  // Whether a message is still to come, if a receive asks for it.
  bool due(const Call& send) const {
    if (send.received || send.transfer->error || closed.contains(send.peer)) return false;
    if (!send.ended) return true;
    // A receive whose `into` is resized after the bytes have landed there takes them with it.
    auto spoiled = [&](const Call& call) {
      return call.could_take(send) && call.failed_with(ErrorCode::kOther);
    };
    if (send.offered) return std::ranges::none_of(calls, spoiled);
    // Inline bytes are sent once they are written; or the endpoint's to write, after a late cancel.
    return !cut_links.contains(send.link) &&
           !(send.transfer->cancellation && dead.contains(send.node));
  }

  static uint64_t serial_of(const Call& call) {
    check(!call.batch || !call.batch->lost_memory, "promise 1: ", call, " has lost its target");
    const uint64_t serial =
        call.batch ? call.batch->serial() : Batch::serial_in(*call.transfer->match);
    check(serial != 0, "promise 1: ", call, " succeeds with wrong bytes");
    return serial;
  }

  static void on_fetched(const Call& fetch, uint64_t serial) {
    check(serial == fetch.publication->serial, "promise 1: ", fetch, " gets another value");
    check(!fetch.too_late, "promise 1: ", fetch, " succeeds with a released ticket");
  }

  void on_received(const Call& receive, uint64_t serial) {
    const auto found = std::ranges::find(calls, serial, &Call::serial);
    check(found != calls.end() && receive.could_take(*found) && node_of(receive) == found->node,
          "promise 1: ", receive, " gets #", serial, ", which is not for it");
    Call& send = *found;
    check(!std::exchange(send.received, true), "promise 2: ", send, " arrives twice");
    for (const Call& other : calls) {
      if (other.node == send.node && receive.could_take(other)) {
        check(other.serial <= serial || !other.received, "promise 2: ", other, " overtook ", send);
        check(other.serial >= serial || !other.ended || !due(other), "promise 2: ", send,
              " overtakes ", other);
      }
      // A message that is put back goes past the receives that are busy with later ones.
      const bool is_busy = any_put_back && (other.transfer->match || other.transfer->done);
      const bool passed_over = other.serial < receive.serial && !other.ended && !is_busy &&
                               other.peer == send.node && other.could_take(send);
      check(!passed_over, "promise 2: ", receive, " is served before ", other);
    }
  }

  // A peer's port is its node's number.
  static int node_of(const Call& call) {
    return call.transfer->peer ? call.transfer->peer->address.port : kAnyone;
  }

  bool explains(const Call& call) const {
    const int peer = node_of(call);
    switch (call.transfer->error->code()) {
      case ErrorCode::kCancelled:
      case ErrorCode::kTimeout:
        return call.transfer->cancellation.has_value();
      case ErrorCode::kClosed:
        return closed.contains(call.node);
      case ErrorCode::kPeerLost:
        return closed.contains(peer) || cut_between.contains({call.node, peer});
      case ErrorCode::kBackendUnavailable:
        return routes_may_run_out;
      case ErrorCode::kTicketExpired:
        return call.publication && call.publication->expired;
      case ErrorCode::kMismatch:
        return call.batch && could_mismatch(call) &&
               (call.batch->lost_memory || call.transfer->wrote || call.batch->untouched());
      default:
        return (call.batch && call.batch->lost_memory) ||
               (call.publication && call.publication->batch.lost_memory);
    }
  }

  bool could_mismatch(const Call& call) const {
    if (call.publication) return &call.publication->batch.form != &call.batch->form;
    return std::ranges::any_of(calls, [&](const Call& send) {
      // An earlier receive may have been matched again since, and have taken it.
      const bool was_waiting = !send.received || any_put_back;
      return call.could_take(send) && was_waiting && &send.batch->form != &call.batch->form;
    });
  }
};

}  // namespace tx::test
