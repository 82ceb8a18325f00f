// A transfer as Python holds it: the engine's Transfer, and the objects that it reads or writes.
// Used under the GIL.
//
// An outcome is collected when a wait returns it, or done() reports it. Until then a receive keeps
// its message and holds `into`, so that it can put the message back. Another receive may also take
// a message that was put back away from it, so `done` is final only once it has been collected.
#pragma once

#include <set>
#include <unordered_map>

#include "engine/engine.h"
#include "python/deadline.h"
#include "python/flatten.h"

namespace tx {

class Operation;
using OperationPtr = std::shared_ptr<Operation>;

// An engine, and the operations that no caller is waiting for. The engine's threads cannot drop
// Python references, so each such operation stays here until a Python thread settles it.
struct Session {
  Session(const Options& options, std::optional<Duration> timeout);
  ~Session();

  // Throws kClosed in a forked child.
  Engine& usable() const;
  Deadline deadline(nb::handle call_timeout) const { return Deadline(call_timeout, timeout); }

  std::shared_ptr<Engine> engine;
  const std::optional<Duration> timeout;
  std::unordered_map<uint64_t, OperationPtr> unsettled;
  // The receives that were given up or timed out, and still have `into`, by each target's address.
  std::set<std::pair<const void*, Operation*>> in_doubt;
};

// Makes the Python exception for an Error.
nb::object to_exception(const Error& error);

class Operation : public std::enable_shared_from_this<Operation> {
 public:
  Operation(std::shared_ptr<Session> session, TransferKind kind)
      : transfer(std::make_shared<Transfer>(kind)), session_(std::move(session)) {}
  ~Operation();

  // Starts it, and returns at once.
  void launch(std::optional<std::string_view> peer);
  // Starts it and waits. At the deadline, or on an exception from a signal handler, it cancels.
  nb::object run(std::optional<std::string_view> peer, Deadline deadline);

  nb::object wait(nb::handle timeout);
  bool done();
  // These two are for an await. The first is as done(), but counts as a wait. The second has `wake`
  // called once, on any thread, when that may have become true.
  bool poll();
  void add_done_callback(nb::object wake);
  void cancel();
  // Cancels it. A receive that has not been collected puts its message back.
  void abandon();
  // Says that nobody can collect it any more.
  void drop() noexcept;

  // Wakes those who watch it. If it has ended, tells autograd and lets go of what it can.
  void settle();
  // Lets leases share in holding the tensors: a transport may read them after a send has ended.
  void share_references();
  // Makes a settled operation ready for another call. False if it is not fit to be kept.
  bool clear();

  std::optional<std::string> peer() const;
  nb::typed<nb::dict, nb::str, nb::int_> routes() const;

  const TransferPtr transfer;
  References references;

 private:
  // What becomes of a receive's message.
  enum class Claim {
    kOpen,       // it may yet be collected
    kAbandoned,  // it goes back, if it comes
    kForgotten,  // it fills `into`, with nobody to collect it
    kSettled,    // it has been collected, or has gone back
  };

  static Error was_cancelled() {
    return Error(ErrorCode::kCancelled, "The transfer was cancelled.");
  }
  bool is_receive() const { return transfer->kind == TransferKind::kReceive; }
  void start(std::optional<std::string_view> peer, bool detached);
  void take_over_targets();
  void set_in_doubt(bool in_doubt);
  void register_unsettled();
  OperationPtr unregister();
  bool wait_until(Deadline& deadline);
  bool wait_for(Duration time);
  bool wait_to_collect(Deadline deadline);
  void finish_local_copy();
  bool finish_redelivery();
  void make_outputs(std::shared_ptr<Outputs> outputs);
  nb::object finish(Deadline deadline);
  void give_up(Error why);
  void on_interrupted(nb::handle exception);

  bool collect();
  void check_targets();
  bool copy_to_blocks();
  bool put_back(Error why);
  void mark_written();
  void let_go();
  void run_done_callbacks();
  nb::object result();
  nb::object rebuilt();
  nb::object rebuilt_or_raise();
  void complete_into();
  Error failure() const;
  Error timed_out(const char* outcome) const;
  [[noreturn]] void raise_with_self(const Error& error, nb::handle cause = {});

  std::shared_ptr<Session> session_;
  std::shared_ptr<References> shared_references_;
  std::vector<nb::object> done_callbacks_;
  Claim claim_ = Claim::kOpen;
  bool registered_ = false;
  bool waited_ = false;
  bool in_doubt_ = false;
  bool wrote_ = false;
  std::optional<Error> into_error_;  // why `into` lacks the bytes that were written
  nb::object result_;
};

// Held by whoever may collect a receive or a fetch. A finalizer in Python would not do: Ctrl-C
// could interrupt it, and leave the receive posted.
class DropGuard {
 public:
  explicit DropGuard(OperationPtr launched) : operation_(std::move(launched)) {}
  DropGuard(DropGuard&&) = default;
  ~DropGuard() {
    if (operation_) operation_->drop();
  }

  OperationPtr operation() const { return operation_; }

 private:
  OperationPtr operation_;
};

}  // namespace tx
