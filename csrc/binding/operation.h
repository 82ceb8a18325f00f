// A transfer as Python holds it: the engine's Transfer, and the objects that it reads or writes.
// Used under the GIL.
#pragma once

#include <unordered_map>

#include "core/engine.h"
#include "values/flatten.h"

namespace tx {

class Operation;
using OperationPtr = std::shared_ptr<Operation>;

// An engine, and the operations that no caller is waiting for. The engine's threads cannot drop
// Python references, so each such operation stays here until a Python thread settles it.
struct Session {
  explicit Session(const Options& options);
  ~Session();

  // Throws kClosed in a forked child.
  Engine& usable() const;

  std::shared_ptr<Engine> engine;
  std::unordered_map<uint64_t, OperationPtr> unsettled;
};

// Makes the Python exception for an Error.
nb::object to_exception(const Error& error);

// None is never. Throws for a negative number, or what is no number.
Time deadline_after(nb::handle timeout);

// Runs the handlers of the signals that have come, and throws what they raise.
void check_signals();

// Calls `wait(until)` without the GIL until it returns true, or the deadline passes, and runs
// signal handlers in between. Returns the last result.
bool wait_interruptibly(Time deadline, const std::function<bool(Time)>& wait);

class Operation : public std::enable_shared_from_this<Operation> {
 public:
  Operation(std::shared_ptr<Session> session, Verb verb)
      : transfer(std::make_shared<Transfer>(verb)), session_(std::move(session)) {}
  ~Operation();

  // Starts it, and returns at once.
  void launch(std::optional<std::string_view> peer);
  // Starts it and waits. At the deadline, or on an exception from a signal handler, it cancels.
  nb::object run(std::optional<std::string_view> peer, Time deadline);

  nb::object wait(nb::handle timeout);
  bool done();
  void cancel();
  // From now on its end is reported at once by Engine::take_unclaimed().
  void watch();
  // For a transfer that is done: tells autograd, and lets go of its memory.
  void settle();
  // Lets leases share in holding the tensors: a transport may read them after a send has ended.
  void share_holds();
  // Makes a settled operation ready for another call. False if it is not fit to be kept.
  bool clear();

  std::optional<std::string> peer() const;
  nb::typed<nb::dict, nb::str, nb::int_> routes() const;

  const TransferPtr transfer;
  Holds holds;

 private:
  void register_unsettled();
  bool wait_until(Time deadline);
  void make_outputs(std::shared_ptr<Outputs> outputs);
  nb::object finish(Time deadline);
  void give_up(Error why);
  void on_interrupted(nb::handle exception);
  bool put_back();
  nb::object result();
  Error timed_out(const char* outcome) const;
  [[noreturn]] void raise_with_self(const Error& error, nb::handle cause = {});

  std::shared_ptr<Session> session_;
  std::shared_ptr<Holds> shared_holds_;
  bool registered_ = false;
  std::optional<uint32_t> replaced_;  // a node of `into` whose tensor has changed its storage
  nb::object result_;
};

}  // namespace tx
