#include "python/operation.h"

#include <nanobind/stl/shared_ptr.h>

#include "python/arguments.h"
#include "python/platform.h"
#include "python/threads.h"

namespace tx {
namespace {

// How long a timed-out call waits to learn whether the receiver got a send's last byte, or for a
// backend to stop.
constexpr Duration kCancelGrace = 250ms;
constexpr Duration kLocalStep = 20ms;  // long enough to make GPU tensors and queue a copy

// A fence that passes once a transfer has ended and the fence `also`, if any, has passed.
class TransferFence final : public Fence {
 public:
  TransferFence(TransferPtr transfer, FencePtr also)
      : transfer_(std::move(transfer)), also_(std::move(also)) {}
  bool passed() const override { return transfer_->done && (!also_ || also_->passed()); }

 private:
  const TransferPtr transfer_;
  const FencePtr also_;
};

}  // namespace

Session::Session(const Options& options, std::optional<Duration> timeout)
    : engine(std::make_shared<Engine>(options, make_platform(options.host))), timeout(timeout) {}

Session::~Session() {
  if (engine->inherited())
    std::construct_at(&engine);  // leak the engine, whose threads and locks are the parent's
}

Engine& Session::usable() const {
  if (engine->inherited()) {
    throw Error(ErrorCode::kClosed,
                "This endpoint belongs to the process that forked this one. "
                "Open a new Endpoint after the fork.");
  }
  return *engine;
}

nb::object to_exception(const Error& error) {
  return call_python("tensorxfer.errors", "from_code",
                     nb::make_tuple(int(error.code()), to_str(error.what())));
}

Operation::~Operation() {
  set_collection_in_doubt(false);
  const MayRunPython allowed;
  shared_references_.reset();
  if (!transfer->done && transfer->id != 0) return;  // it belongs to a fork's parent
  transfer->payload.regions.clear();
  transfer->output_device.reset();
  transfer->match.reset();
}

// ---- Starting and waiting ----

void Operation::start(nb::object peers, bool detached) {
  Engine& engine = session_->usable();
  if (!session_->collection_in_doubt.empty()) take_over_targets();
  named_ = std::move(peers);
  if (PyUnicode_Check(named_.ptr())) {
    const std::string_view address = to_utf8(named_);
    return engine.start(transfer, {&address, 1}, detached);
  }
  std::vector<std::string_view> addresses;
  if (!named_.is_none()) {
    for (nb::handle member : named_) addresses.push_back(to_utf8(member));
  }
  engine.start(transfer, addresses, detached);
}

// Abandons the receives in Session::collection_in_doubt that share a tensor with this transfer's
// `into`, and makes this transfer wait for them to end before it writes. This is needed because `t
// = irecv(into=x)` in a loop starts the next receive before it drops the previous one.
void Operation::take_over_targets() {
  std::vector<OperationPtr> earlier;
  for (const References::Target& target : references.targets) {
    for (auto next = session_->collection_in_doubt.lower_bound({target.data, nullptr});
         next != session_->collection_in_doubt.end() && next->first == target.data; ++next) {
      if (!std::ranges::count(earlier, next->second, &OperationPtr::get)) {
        earlier.push_back(next->second->shared_from_this());
      }
    }
  }
  for (const OperationPtr& receive : earlier) {
    receive->abandon();
    if (receive->transfer->done) continue;
    transfer->payload.fence =
        std::make_shared<TransferFence>(receive->transfer, transfer->payload.fence);
  }
}

void Operation::set_collection_in_doubt(bool collection_in_doubt) {
  if (!is_receive() ||
      std::exchange(collection_in_doubt_, collection_in_doubt) == collection_in_doubt)
    return;
  for (const References::Target& target : references.targets) {
    if (!collection_in_doubt) session_->collection_in_doubt.erase({target.data, this});
    if (collection_in_doubt && target.data)
      session_->collection_in_doubt.emplace(target.data, this);
  }
}

void Operation::launch(nb::object peers) {
  start(std::move(peers), true);
  transfer->done ? settle() : register_unsettled();
}

nb::object Operation::run(nb::object peers, Deadline deadline) {
  start(std::move(peers), false);
  try {
    return finish(deadline);
  } catch (nb::python_error& error) {
    const bool has_transfer = !nb::getattr(error.value(), "transfer", nb::none()).is_none();
    if (!has_transfer && !session_->engine->inherited()) on_interrupted(error.value());
    throw;
  } catch (const std::bad_alloc&) {
    cancel_and_wait(Error(ErrorCode::kCancelled, "The call ran out of memory."));
    settle();
    throw;
  }
}

nb::object Operation::finish(Deadline deadline) {
  while (!wait_to_collect(deadline)) {
    cancel_and_wait(timed_out("It has been cancelled."));
    if (transfer->done) continue;
    raise_with_self(timed_out(transfer->is_outgoing()
                                  ? "All of it has left, but the receiver has not confirmed it; "
                                    "the error's .transfer will tell how it ends."
                                  : "A backend's read or a copy to the GPU cannot be stopped, and "
                                    "may still write; the error's .transfer ends when that does."));
  }
  return result();
}

nb::object Operation::wait(nb::handle timeout) {
  const Deadline deadline = session_->deadline(timeout);
  waited_ = true;
  if (!wait_to_collect(deadline) && !finish_redelivery()) raise_with_self(timed_out("It goes on."));
  return result();
}

bool Operation::wait_to_collect(Deadline deadline) {
  while (wait_until(deadline)) {
    if (is_receive()) check_signals();
    if (collect()) return true;
  }
  return false;
}

size_t Operation::wait_any(const std::vector<Operation*>& operations, nb::handle timeout) {
  Deadline deadline = operations.front()->session_->deadline(timeout);
  std::vector<Engine::Group> groups;
  for (Operation* operation : operations) {
    Engine* engine = &operation->session_->usable();
    auto group = std::ranges::find(groups, engine, &Engine::Group::engine);
    if (group == groups.end()) group = groups.insert(group, {engine, {}});
    group->transfers.push_back(operation->transfer.get());
    operation->waited_ = true;
  }
  struct StopWaiting {
    ~StopWaiting() {
      for (Operation* operation : operations) {
        operation->stop_waiting();
        error_of([&] { operation->keep_uncollected_message(); });
      }
    }
    const std::vector<Operation*>& operations;
  } at_return{operations};

  auto wait = [&](Time until) {
    Time progressed_at;
    const bool any_done = Engine::wait_any(groups, until, progressed_at);
    deadline.note_progress(progressed_at);
    return any_done;
  };
  do {
    check_signals();
    for (size_t i = 0; i < operations.size(); ++i) {
      if (operations[i]->transfer->done && operations[i]->done()) return i;
    }
  } while (wait_interruptibly(deadline, wait));
  const Error first = operations.front()->timed_out("None has been cancelled.");
  throw Error(ErrorCode::kTimeout, "None of the ", operations.size(),
              " transfers ended in time. The first: ", first.what());
}

void Operation::stop_waiting() noexcept {
  if (transfer->done || session_->engine->inherited()) return;
  session_->engine->stop_waiting(*transfer);
  error_of([&] { set_collection_in_doubt(true); });
}

bool Operation::wait_until(Deadline& deadline) {
  struct StopsWaiting {
    ~StopsWaiting() { self.stop_waiting(); }
    Operation& self;
  } at_return{*this};

  while (!transfer->done) {
    std::shared_ptr<Outputs> outputs;
    const bool in_time = wait_interruptibly(deadline, [&](Time until) {
      Time progressed_at;
      outputs = session_->usable().wait(*transfer, until, progressed_at);
      deadline.note_progress(progressed_at);
      return outputs || transfer->done;
    });
    if (!in_time) return false;
    if (outputs) make_outputs(std::move(outputs));
  }
  return true;
}

bool Operation::wait_for(Duration time) {
  Deadline deadline(Clock::now() + time);
  return wait_until(deadline);
}

// Waits for the local copy of a message whose bytes have all arrived. It runs no signal handler,
// since drop() could not raise the handler's exception.
void Operation::finish_local_copy() {
  Engine& engine = *session_->engine;
  while (engine.is_placing(*transfer)) {
    WithoutGil released;
    Time ignored;
    if (auto outputs = engine.wait(*transfer, Clock::now() + kLocalStep, ignored)) {
      engine.delegate(std::move(outputs));
    }
  }
}

// Waits for a message that was put back to be delivered to this receive, and returns true if it has
// then been collected. Otherwise a caller that polls with a timeout shorter than the copy into its
// tensors would put the message back forever.
bool Operation::finish_redelivery() {
  if (!session_->usable().takes_put_back_message(*transfer)) return false;
  wait_for(kLocalStep);
  finish_local_copy();
  return collect();
}

void Operation::make_outputs(std::shared_ptr<Outputs> outputs) {
  try {
    if (make_outputs_here(*outputs)) return;
  } catch (...) {
    session_->engine->delegate(std::move(outputs));
    throw;
  }
  session_->engine->delegate(std::move(outputs));
}

bool Operation::done() {
  if (!collect()) session_->usable().detach(*transfer, false);
  if (!collect()) return false;
  complete_into();
  drop_references();
  return true;
}

void Operation::add_done_callback(nb::object wake) {
  done_callbacks_.push_back(std::move(wake));
  register_unsettled();
  session_->usable().detach(*transfer, true);
  // If the transfer ended before detach(), the worker thread will not report it.
  if (transfer->done) settle();
}

bool Operation::poll() {
  waited_ = true;
  return done() || finish_redelivery();
}

// ---- Cancelling ----

void Operation::cancel() {
  if (!transfer->done) session_->usable().cancel(transfer, was_cancelled());
}

void Operation::abandon() {
  if (session_->engine->inherited()) return;
  cancel();
  if (!is_receive() || claim_ != Claim::kOpen) return;
  claim_ = Claim::kAbandoned;
  register_unsettled();
  if (!transfer->done) set_collection_in_doubt(true);
  finish_local_copy();  // the next receive must find the message
  settle();
}

void Operation::drop() noexcept {
  if (claim_ != Claim::kOpen || session_->engine->inherited()) return;
  const nb::error_scope being_raised;
  try {
    if (is_receive() && (waited_ || !transfer->has_into())) return abandon();
    claim_ = Claim::kForgotten;
    settle();
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("dropping a transfer");
  } catch (const std::exception&) {
    // Out of memory. The operation stays registered, and closing the endpoint settles it.
  }
}

// Cancels the transfer and waits for it to end. If a peer or a backend delays that, it returns
// early, and the session holds the memory for as long as the transfer goes on.
void Operation::cancel_and_wait(Error why) {
  Engine& engine = *session_->engine;
  register_unsettled();
  engine.cancel(transfer, std::move(why));
  engine.detach(*transfer, false);
  while (!wait_for(kCancelGrace)) {
    // A copy that is under way ends soon. A peer or a backend may take for ever.
    if (transfer->is_outgoing() || engine.waits_for_backend(*transfer)) return;
  }
}

// Called when a signal handler has raised during a blocking call. Either the call has no effect, or
// the exception gets a `transfer` attribute through which the caller can learn the outcome.
void Operation::on_interrupted(nb::handle exception) {
  const Error interrupted(ErrorCode::kCancelled, "The call was interrupted.");
  cancel_and_wait(interrupted);
  if (transfer->done && is_receive()) put_back(interrupted);
  settle();
  if (!transfer->moves_tensors()) return;
  if (transfer->done && (transfer->error || transfer->kind == TransferKind::kFetch)) return;
  if (PyObject_SetAttrString(exception.ptr(), "transfer", nb::cast(shared_from_this()).ptr())) {
    PyErr_Clear();
  }
}

}  // namespace tx
