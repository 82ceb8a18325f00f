// An Operation is a transfer as Python holds it: the engine's Transfer, and references to the
// objects that the transfer reads or writes.
//
// A transfer's outcome is collected when a wait returns it, or done() reports it. Until then a
// receive keeps its message and holds `into`, so that it can put the message back for another
// receive. A message that was put back may also be taken away again from the receive that has
// matched it. So Transfer::done is final only once the outcome has been collected.
//
// operation.cpp has starting, waiting and cancelling, operation_result.cpp has what follows the
// end, and operation_reports.cpp has its errors and properties. Used under the GIL.
#pragma once

#include <set>
#include <unordered_map>

#include "engine/engine.h"
#include "python/deadline.h"
#include "python/flatten.h"

namespace tx {

class Operation;
using OperationPtr = std::shared_ptr<Operation>;

// The state that an endpoint shares with its operations, which may outlive it.
struct Session {
  Session(const Options& options, std::optional<Duration> timeout);
  ~Session();

  // Returns the engine. Throws kClosed in a forked child.
  Engine& usable() const;
  Deadline deadline(nb::handle call_timeout) const { return Deadline(call_timeout, timeout); }

  std::shared_ptr<Engine> engine;
  const std::optional<Duration> timeout;
  // The operations that no caller is waiting for, by transfer id. The engine's threads cannot drop
  // Python references, so each stays here until a Python thread calls its settle().
  std::unordered_map<uint64_t, OperationPtr> unsettled;
  // The receives that still hold `into` but may never be collected, because they were abandoned or
  // a wait for them ended early. There is an entry for the address of each tensor of `into`.
  std::set<std::pair<const void*, Operation*>> collection_in_doubt;
};

// Makes the Python exception for an Error.
nb::object to_exception(const Error& error);

class Operation : public std::enable_shared_from_this<Operation> {
 public:
  Operation(std::shared_ptr<Session> session, TransferKind kind)
      : transfer(std::make_shared<Transfer>(kind)), session_(std::move(session)) {}
  ~Operation();

  // Starts the transfer, and returns at once. `peers` is as sources_in() returns it.
  void launch(nb::object peers);
  // Starts the transfer and waits for its result. The transfer is cancelled at the deadline, or if
  // a signal handler raises.
  nb::object run(nb::object peers, Deadline deadline);

  nb::object wait(nb::handle timeout);
  // Collects the first of the operations that has ended, and returns its position. For the others
  // this counts as a wait that has timed out.
  static size_t wait_any(const std::vector<Operation*>& operations, nb::handle timeout);
  bool done();
  // For `await`: like done(), but a later drop() then cancels the receive even if it has `into`.
  bool poll();
  // For `await`: has `wake` called once, on any thread, when poll() may have become true.
  void add_done_callback(nb::object wake);
  void cancel();
  // Cancels the transfer. A receive that has not been collected also puts its message back.
  void abandon();
  // Called when nobody can collect the outcome any more. It cancels a receive and puts its message
  // back. A fetch keeps running, and so does a receive with `into` that was never waited for.
  void drop() noexcept;

  // Runs the done callbacks. If the transfer has ended, it first tells autograd of any write, and
  // drops the references unless the outcome may still be collected.
  void settle();
  // Shares ownership of the tensors with leases, since a transport may read them after a send ends.
  void share_references();
  // Resets a settled operation for another call. Returns false if it is still in use, or if its
  // buffers are too large to keep.
  bool clear();

  // Each of these two is None if it is not known.
  nb::object peer() const;
  nb::object tag() const;
  Engine::Bytes progress() const { return session_->usable().bytes_of(*transfer); }
  nb::typed<nb::dict, nb::str, nb::int_> routes() const;

  const TransferPtr transfer;
  References references;

 private:
  // What becomes of a receive's message.
  enum class Claim {
    kOpen,       // the message may yet be collected
    kAbandoned,  // the message is put back, if one arrives
    kForgotten,  // the message fills `into`, but nobody will collect it
    kResolved,   // the message has been collected or put back
  };

  static Error was_cancelled() {
    return Error(ErrorCode::kCancelled, "The transfer was cancelled.");
  }
  bool is_receive() const { return transfer->kind == TransferKind::kReceive; }
  void start(nb::object peers, bool detached);
  void take_over_targets();
  void set_collection_in_doubt(bool collection_in_doubt);
  void register_unsettled();
  OperationPtr unregister();
  void stop_waiting() noexcept;
  bool wait_until(Deadline& deadline);
  bool wait_for(Duration time);
  bool wait_to_collect(Deadline deadline);
  void finish_local_copy();
  bool finish_redelivery();
  void make_outputs(std::shared_ptr<Outputs> outputs);
  nb::object finish(Deadline deadline);
  void cancel_and_wait(Error why);
  void on_interrupted(nb::handle exception);

  bool collect();
  void check_targets();
  void keep_uncollected_message();
  bool copy_to_blocks();
  bool put_back(Error why);
  void mark_written();
  void drop_references();
  void run_done_callbacks();
  nb::object result();
  nb::object rebuilt();
  nb::object rebuilt_or_raise();
  void complete_into();
  Error failure() const;
  [[noreturn]] void raise_failure() const;
  nb::object lost_peer() const;
  Error timed_out(const char* outcome) const;
  [[noreturn]] void raise_with_self(const Error& error, nb::handle cause = {});

  std::shared_ptr<Session> session_;
  nb::object named_;  // the peers, as the caller has passed them
  std::shared_ptr<References> shared_references_;
  std::vector<nb::object> done_callbacks_;
  Claim claim_ = Claim::kOpen;
  bool registered_ = false;
  bool waited_ = false;
  bool collection_in_doubt_ = false;
  bool wrote_ = false;
  std::optional<Error> into_error_;  // why `into` lacks the bytes that were written
  nb::object result_;
};

// Calls Operation::drop() when destroyed. The Python object that may collect a receive or a fetch
// holds one. A finalizer in Python would not do: Ctrl-C could interrupt it, and leave the receive
// posted.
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
