// The simulation's oracle, which checks each result that an application sees against the library's
// guarantees. It knows which calls were made and which faults were injected, but nothing of the
// protocol.
//
// A failure's message starts with the guarantee that was broken: "right bytes", "order", "memory
// lifetime" or "no hang". docs/testing.md describes them. Single-threaded.
#pragma once

#include <deque>
#include <set>

#include "simulation/checked_value.h"
#include "test_endpoint.h"

namespace tx::test {

constexpr int kAnySource = -1;
constexpr std::string_view kLibraryTag = "\"tensorxfer.test\"";

struct Publication {
  int owner;
  uint64_t serial;
  CheckedValue value;
  bool writable;
  Ticket ticket = {};
  bool filled = true;  // otherwise it has another value's bytes, until its watermark is raised
  bool released = false;
  bool reused = false;   // its release has returned, so its memory is poisoned
  bool expired = false;  // released by a call of release(), and not only by its owner's close
};

// A send, a receive, a fetch or a write.
struct Call {
  uint64_t serial;  // numbers a run's calls and publications in one sequence
  int node, peer;
  std::optional<CheckedValue> value = {};  // what is sent, or `into`
  TransferPtr transfer = nullptr;
  bool ended = false;

  uint64_t last_call_at_end = 0;  // the serial of the newest call when this one ended

  // Only for a send.
  uint64_t link = 0;
  bool offered = false;   // it has offered tensors, so it ends only after the receiver has them
  bool received = false;  // some receive has returned its message

  bool received_by_any_tag = false;

  // Only for a receive from a list, whose `peer` is kAnySource.
  std::vector<int> members = {};

  // Only for a fetch or a write.
  const Publication* publication = nullptr;
  bool already_released = false;  // the publication was released before the call began

  TransferKind kind() const { return transfer->kind; }
  bool failed_with(ErrorCode code) const {
    return transfer->error && transfer->error->code() == code;
  }
  bool could_match(const Call& send) const {
    return kind() == TransferKind::kReceive && send.kind() == TransferKind::kSend &&
           send.peer == node && (names(send.node) || (peer == kAnySource && members.empty())) &&
           (takes_any_tag() ? send.transfer->tag != kLibraryTag
                            : transfer->tag == send.transfer->tag);
  }
  bool names(int source) const { return peer == source || std::ranges::count(members, source); }
  bool takes_any_tag() const { return transfer->tag == kAnyTag; }
};

inline std::ostream& operator<<(std::ostream& out, const Call& call) {
  constexpr std::array kKindNames = {"send", "receive", "fetch", "write"};
  return out << kKindNames[size_t(call.kind())] << " #" << call.serial;
}

class Checker {
 public:
  // Called as each transfer ends, in that order.
  void on_end(Call& call) {
    check(!std::exchange(call.ended, true), "order: ", call, " ends twice");
    call.last_call_at_end = calls.back().serial;
    if (call.transfer->error) {
      check(error_has_cause(call), "right bytes: ", call,
            " fails, and no injected fault explains it: ", call.transfer->error->what());
    } else if (call.kind() == TransferKind::kWrite) {
      on_written(call);
    } else if (call.kind() != TransferKind::kSend) {
      const uint64_t serial = serial_of(call);
      call.kind() == TransferKind::kFetch ? on_fetched(call, serial) : on_received(call, serial);
    }
    if (call.value) call.value->poison();
  }

  // Called when nothing more can happen without a new call. Checks that no call still waits that
  // should have ended.
  void check_idle() const {
    for (const Call& call : calls) {
      if (call.ended) continue;
      check(!call.transfer->cancellation, "no hang: ", call, " is cancelled, and never ends");
      if (call.publication && call.kind() == TransferKind::kFetch && !call.publication->filled &&
          !call.publication->released)
        continue;
      check(!call.publication, "no hang: ", call, " never ends");
      if (call.kind() == TransferKind::kSend) {
        check(!with_ample_budget.contains(call.peer) && !closed.contains(call.peer),
              "no hang: ", call,
              " never ends, though its receiver has the budget for it, or has closed");
        continue;
      }
      const bool names_dead = std::ranges::any_of(dead, [&](int node) { return call.names(node); });
      check(!closed.contains(call.node) && !names_dead, "no hang: ", call,
            " goes on waiting, though one of its ends is gone");
      for (const Call& send : calls) {
        check(!call.could_match(send) || !must_arrive(send), "no hang: ", call, " never gets ",
              send);
      }
    }
  }

  // Called when every call has ended.
  void check_final() const {
    for (const Call& call : calls) {
      const bool withdrawn =
          call.failed_with(ErrorCode::kCancelled) || call.failed_with(ErrorCode::kTimeout);
      check(!call.received || !withdrawn, "order: ", call, " was withdrawn, and arrived");
      if (call.kind() == TransferKind::kSend || call.transfer->error || call.value) continue;
      check(CheckedValue::serial_in(*call.transfer->match), "memory lifetime: ", call,
            "'s result has changed");
    }
  }

  // A transport may go on reading the source of a withdrawn send, but only under a lease.
  void on_source_read(uintptr_t address, bool leases_may_expire) const {
    for (const Call& call : calls) {
      if (!call.ended || !call.value || !call.value->contains(address)) continue;
      check(leases_may_expire || !call.value->is_freed(), "memory lifetime: ", call,
            "'s memory is read after its free");
      check(leases_may_expire || call.transfer->error, "memory lifetime: ", call,
            "'s memory is read after its success");
    }
  }

  std::deque<Call> calls;
  std::set<int> with_ample_budget;  // the nodes whose receive budget fits every message

  // The faults that have been injected. The Simulator records them here.
  std::set<int> closed, dead;
  std::set<uint64_t> cut_links;
  std::set<std::pair<int, int>> cut_between;  // pairs of nodes, each in both orders
  bool routes_may_run_out = false;  // a transport may have failed, with no route to fall back on
  bool any_put_back = false;

  uint64_t checked_writes = 0;

 private:
  // Whether this send's message has not been received yet, and must arrive if a receive asks for
  // it.
  bool must_arrive(const Call& send) const {
    if (send.received || send.transfer->error || closed.contains(send.peer)) return false;
    if (!send.ended) return true;
    // A receive uses up its message if its `into` is resized after the bytes were written to it.
    auto used_it_up = [&](const Call& call) {
      return call.could_match(send) && call.failed_with(ErrorCode::kOther);
    };
    if (send.offered) return std::ranges::none_of(calls, used_it_up);
    // An inline send succeeds once its bytes are written to the link, so a cut may lose them. If it
    // was cancelled too late, it succeeds with bytes still queued, which are lost if its node dies.
    return !cut_links.contains(send.link) &&
           !(send.transfer->cancellation && dead.contains(send.node));
  }

  static uint64_t serial_of(const Call& call) {
    check(!call.value || !call.value->resized, "right bytes: ", call,
          " succeeds, though its `into` was resized");
    const uint64_t serial =
        call.value ? call.value->serial() : CheckedValue::serial_in(*call.transfer->match);
    check(!call.value || !call.value->fits_no_message(), "right bytes: ", call,
          " succeeds, though its tied tensors get different values");
    check(serial != 0, "right bytes: ", call, " succeeds with wrong bytes");
    return serial;
  }

  static void on_fetched(const Call& fetch, uint64_t serial) {
    check(serial == fetch.publication->serial, "right bytes: ", fetch, " gets another value");
    check(!fetch.already_released, "right bytes: ", fetch, " succeeds with a released ticket");
  }

  // The publication must have the write's bytes, unless another write may have landed after it.
  void on_written(const Call& write) {
    const Publication& publication = *write.publication;
    check(publication.writable && !write.already_released, "right bytes: ", write,
          " succeeds with a ticket that allows no write");
    auto may_land_later = [&](const Call& other) {
      if (&other == &write || other.publication != &publication) return false;
      const bool has_landed =
          other.ended && !other.transfer->error && other.last_call_at_end < write.serial;
      return !has_landed && (other.node != write.node || other.serial > write.serial);
    };
    if (publication.reused || publication.value.resized ||
        std::ranges::any_of(calls, may_land_later))
      return;
    check(publication.value.serial() == write.serial, "right bytes: ", write,
          " succeeds, but its bytes are not in place");
    ++checked_writes;
  }

  void on_received(const Call& receive, uint64_t serial) {
    const auto found = std::ranges::find(calls, serial, &Call::serial);
    check(found != calls.end() && receive.could_match(*found) && node_of(receive) == found->node,
          "right bytes: ", receive, " gets #", serial, ", which is not for it");
    Call& send = *found;
    check(!std::exchange(send.received, true), "order: ", send, " arrives twice");
    check(receive.transfer->message_tag() == send.transfer->tag, "right bytes: ", receive,
          " reports another tag than that of ", send);
    send.received_by_any_tag = receive.takes_any_tag();
    for (const Call& other : calls) {
      if (other.node == send.node && receive.could_match(other)) check_order(send, other);
      if (other.serial < receive.serial && !other.ended && other.could_match(send)) {
        check(may_be_skipped(other, send), "order: ", receive, " is served before ", other);
      }
    }
  }

  // `send` has just been received. The receive could have matched `other` too, which has the same
  // sender.
  void check_order(const Call& send, const Call& other) const {
    const bool is_earlier = other.serial < send.serial;
    bool was_received = other.received;
    if (other.transfer->tag != send.transfer->tag) {
      // A receive for a message's own tag takes it out of the order of all tags. With a small
      // budget it also lets that message be sent before earlier ones.
      auto has_own_receive = [&](const Call& message) {
        return std::ranges::any_of(calls, [&](const Call& call) {
          return call.could_match(message) && !call.takes_any_tag();
        });
      };
      if (has_own_receive(is_earlier ? other : send)) return;
      if (!with_ample_budget.contains(send.peer) && has_own_receive(is_earlier ? send : other))
        return;
      was_received = other.received_by_any_tag;
    }
    check(other.serial <= send.serial || !was_received, "order: ", other, " overtook ", send);
    check(!is_earlier || !other.ended || !must_arrive(other), "order: ", send, " overtakes ",
          other);
  }

  // Whether a receive that has not ended may have been busy with another message, when a later
  // receive was matched with this one.
  bool may_be_skipped(const Call& receive, const Call& send) const {
    const bool is_busy = receive.transfer->match || receive.transfer->done;
    // With one lane to take from, it is busy only if a message was put back ahead of its own.
    if (receive.peer == send.node && !receive.takes_any_tag()) return is_busy && any_put_back;
    auto was_withdrawn = [&](const Call& other) {
      return receive.could_match(other) && other.transfer->error;
    };
    return is_busy || any_put_back || std::ranges::any_of(calls, was_withdrawn);
  }

  // Returns the node at the other end of a call. A peer's port is its node's number.
  static int node_of(const Call& call) {
    return call.transfer->peer ? call.transfer->peer->address.port : kAnySource;
  }

  // Whether a cancellation, an injected fault or a mismatched `into` explains the call's error.
  bool error_has_cause(const Call& call) const {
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
      case ErrorCode::kUnauthorized:
        return call.kind() == TransferKind::kWrite && !call.publication->writable;
      case ErrorCode::kMismatch:
        if (call.kind() == TransferKind::kWrite) return could_mismatch(call);
        return call.value && could_mismatch(call) &&
               (call.value->resized || call.transfer->wrote || call.value->untouched());
      default:
        return (call.value && call.value->resized) ||
               (call.publication && call.publication->value.resized);
    }
  }

  bool could_mismatch(const Call& call) const {
    if (call.value->fits_no_message()) return true;
    if (call.publication) return &call.publication->value.schema != &call.value->schema;
    return std::ranges::any_of(calls, [&](const Call& send) {
      // After a put-back, an earlier receive may have been matched again and have taken this
      // message.
      const bool was_waiting = !send.received || any_put_back;
      return call.could_match(send) && was_waiting && &send.value->schema != &call.value->schema;
    });
  }
};

}  // namespace tx::test
