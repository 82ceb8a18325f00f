#include "binding/operation.h"

#include <nanobind/stl/shared_ptr.h>

#include "python/platform.h"
#include "python/threads.h"
#include "values/array.h"
#include "values/rebuild.h"

namespace tx {
namespace {

// A signal usually ends a sleep at once, but not if it was delivered to another thread.
constexpr Duration kSignalInterval = 100ms;
// How long a timed-out call waits to hear whether the receiver took a send's last byte, or for a
// backend to stop.
constexpr Duration kCancelGrace = 250ms;
constexpr double kAsGoodAsNever = 1e9;  // seconds

}  // namespace

Session::Session(const Options& options)
    : engine(std::make_shared<Engine>(options, make_platform(options.host))) {}

Session::~Session() {
  if (engine->inherited())
    std::construct_at(&engine);  // it is leaked: its threads and locks are the parent's
}

Engine& Session::usable() const {
  if (engine->inherited()) {
    throw Error(Fault::kClosed,
                "This endpoint belongs to the process that forked this one. "
                "Open a new Endpoint after the fork.");
  }
  return *engine;
}

nb::object to_exception(const Error& error) {
  return call_python("tensorxfer.errors", "from_fault",
                     nb::make_tuple(int(error.fault()), to_str(error.what())));
}

Time deadline_after(nb::handle timeout) {
  if (timeout.is_none()) return kNever;
  double seconds = PyFloat_AsDouble(timeout.ptr());
  if (PyErr_Occurred()) {
    PyErr_Clear();
    throw Error(Fault::kBadType, "timeout is a number of seconds or None, not a ",
                Py_TYPE(timeout.ptr())->tp_name, ".");
  }
  if (!(seconds >= 0))
    throw Error(Fault::kBadValue, "timeout is ", seconds, "; it must be 0 or more.");
  if (seconds >= kAsGoodAsNever) return kNever;
  return Clock::now() + std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
}

void check_signals() {
  if (PyErr_CheckSignals()) throw nb::python_error();
}

bool wait_interruptibly(Time deadline, const std::function<bool(Time)>& wait) {
  while (true) {
    {
      WithoutGil released;
      if (wait(std::min(deadline, Clock::now() + kSignalInterval))) return true;
    }
    check_signals();
    if (Clock::now() >= deadline) return false;
  }
}

Operation::~Operation() {
  const MayRunPython allowed;
  shared_holds_.reset();
  if (!transfer->done && transfer->id != 0) return;  // it belongs to a fork's parent
  transfer->destination.reset();
  transfer->match.reset();
}

void Operation::launch(std::optional<std::string_view> peer) {
  session_->usable().start(transfer, peer, true);
  transfer->done ? settle() : register_unsettled();
}

nb::object Operation::run(std::optional<std::string_view> peer, Time deadline) {
  session_->usable().start(transfer, peer, false);
  try {
    nb::object value = finish(deadline);
    check_signals();  // or the interpreter would, with the value on its stack
    return value;
  } catch (nb::python_error& error) {
    const bool ours = !nb::getattr(error.value(), "transfer", nb::none()).is_none();
    if (!ours && !session_->engine->inherited()) on_interrupted(error.value());
    throw;
  } catch (const std::bad_alloc&) {
    give_up(Error(Fault::kCancelled, "The call ran out of memory."));
    throw;
  }
}

nb::object Operation::finish(Time deadline) {
  if (!wait_until(deadline)) give_up(timed_out("It has been cancelled."));
  if (!transfer->done) {
    raise_with_self(timed_out(transfer->verb == Verb::kSend
                                  ? "All of it has left, but the receiver has not confirmed it; "
                                    "the error's .transfer will tell how it ends."
                                  : "A backend's read or a copy to the GPU cannot be stopped, and "
                                    "may still write; the error's .transfer ends when that does."));
  }
  return result();
}

bool Operation::wait_until(Time deadline) {
  while (!transfer->done) {
    std::shared_ptr<Outputs> outputs;
    const bool in_time = wait_interruptibly(deadline, [&](Time until) {
      outputs = session_->usable().wait(*transfer, until);
      return outputs || transfer->done;
    });
    if (!in_time) return false;
    if (outputs) make_outputs(std::move(outputs));
  }
  return true;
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

// Cancels, and sees to it that the memory is held for as long as the transfer goes on.
void Operation::give_up(Error why) {
  Engine& engine = *session_->engine;
  register_unsettled();
  engine.cancel(transfer, std::move(why));
  engine.detach(*transfer, false);
  while (!wait_until(Clock::now() + kCancelGrace)) {
    // A copy that is under way ends soon. A peer or a backend may take for ever.
    if (transfer->verb == Verb::kSend || engine.waits_for_backend(*transfer)) return;
  }
  settle();
}

// A call that a signal's handler ends either has no effect, or says which transfer has.
void Operation::on_interrupted(nb::handle exception) {
  give_up(Error(Fault::kCancelled, "The call was interrupted."));
  if (transfer->verb == Verb::kConnect) return;
  if (transfer->done && (transfer->error || transfer->verb == Verb::kFetch)) return;
  if (transfer->done && transfer->verb == Verb::kReceive && put_back()) return;
  if (PyObject_SetAttrString(exception.ptr(), "transfer", nb::cast(shared_from_this()).ptr())) {
    PyErr_Clear();
  }
}

// Leaves a copy of what a receive got for the next one: `into` is the caller's again.
bool Operation::put_back() try {
  Payload payload;
  Holds sources;
  flatten(result(), Use::kPublish, 0, payload, sources);
  if (payload.fence || std::ranges::any_of(payload.regions, &Region::on_gpu)) return false;
  Parcel parcel;
  parcel.describe(payload, transfer->tag);
  if (!parcel.fill(payload, true)) return false;

  WithoutGil released;
  auto message = std::make_shared<Incoming>(std::move(parcel.head));
  message->prepare_landing(false);
  for (size_t i = 0; i < payload.regions.size(); ++i) {
    Region& region = payload.regions[i];
    if (!message->blocks[i]) continue;
    if (!region.hold()) return false;
    pack(region.view, 0, region.view.size, message->blocks[i].get());
  }
  message->peer = transfer->peer;
  message->route = transfer->carriage.route;
  message->shares = transfer->carriage.backends;
  session_->engine->put_back(message);
  return true;
} catch (const std::exception&) {
  return false;
}

nb::object Operation::wait(nb::handle timeout) {
  if (!wait_until(deadline_after(timeout))) raise_with_self(timed_out("It goes on."));
  return result();
}

bool Operation::done() {
  if (!transfer->done) session_->usable().detach(*transfer, false);
  if (!transfer->done) return false;
  settle();
  return true;
}

void Operation::cancel() {
  if (transfer->done) return;
  session_->usable().cancel(transfer, Error(Fault::kCancelled, "The transfer was cancelled."));
}

void Operation::watch() { session_->usable().detach(*transfer, true); }

void Operation::settle() {
  // Dropping a reference can run any Python code, so take them out first and drop them last.
  decltype(session_->unsettled)::node_type registration;
  if (registered_) registration = session_->unsettled.extract(transfer->id);
  transfer->payload.regions.clear();
  if (std::exchange(transfer->wrote, false)) {
    for (const auto& [node, tensor, storage] : holds.targets) {
      if (!storage) continue;
      if (storage != torch::storage_of(tensor).data) replaced_ = node;
      torch::mark_written(tensor);
    }
  }
  transfer->payload.fence.reset();
  if (shared_holds_ || transfer->destination) {
    const MayRunPython allowed;
    std::exchange(shared_holds_, nullptr);
    std::exchange(transfer->destination, nullptr);
  }
  while (!holds.objects.empty()) {
    nb::object last = std::move(holds.objects.back());
    holds.objects.pop_back();
  }
}

void Operation::share_holds() {
  transfer->payload.keeper = shared_holds_ = share_with_core(std::exchange(holds, {}));
}

bool Operation::clear() {
  constexpr size_t kLargestKept = 256 * KiB;
  if (!transfer->done || transfer.use_count() > 1 || registered_ ||
      transfer->payload.manifest.encoded_size() + transfer->parcel.head.size() > kLargestKept) {
    return false;
  }
  std::atomic_thread_fence(std::memory_order_acquire);  // after the engine's last reference went
  transfer->clear();
  holds.targets.clear();
  result_.reset();
  return true;
}

void Operation::register_unsettled() {
  session_->unsettled.emplace(transfer->id, shared_from_this());
  registered_ = true;
}

nb::object Operation::result() {
  settle();
  if (transfer->error) throw session_->engine->in_context(*transfer, *transfer->error);
  if (replaced_) {
    throw Error(Fault::kOther, "into", transfer->payload.manifest.path_to(*replaced_),
                " was given another storage (by set_ or .data) during the transfer, and the "
                "bytes went to its old one.");
  }
  if (!result_ && (transfer->verb == Verb::kReceive || transfer->verb == Verb::kFetch)) {
    try {
      IncomingPtr message = transfer->match;
      nb::object value =
          message ? rebuild(*message, holds) : rebuild(transfer->payload.manifest, holds);
      if (!result_) result_ = std::move(value);  // another thread may have been quicker
    } catch (const std::exception& cause) {
      auto* raised = dynamic_cast<const nb::python_error*>(&cause);
      if (raised && !raised->matches(PyExc_Exception)) throw;
      raise_with_self(Error(Fault::kOther, "The value arrived, but cannot be rebuilt here: ",
                            raised ? nb::str(raised->value()).c_str() : cause.what(),
                            ". The error's .transfer.wait() tries again."),
                      raised ? raised->value() : nb::handle());
    }
    const MayRunPython allowed;
    std::exchange(transfer->match, nullptr);
  }
  return result_ ? result_ : nb::none();
}

Error Operation::timed_out(const char* outcome) const {
  PeerPtr peer = session_->engine->peer_of(*transfer);
  const std::string name = peer ? peer->address.redacted() : "any peer";
  const std::string what = transfer->verb == Verb::kSend    ? "The send to " + name
                           : transfer->verb == Verb::kFetch ? "The fetch from " + name
                           : transfer->verb == Verb::kConnect
                               ? "Connecting to " + name
                               : concat("The receive from ", name, " with tag ", transfer->tag);
  return Error(Fault::kTimeout, what, " timed out. ", session_->usable().why_overdue(*transfer),
               " ", outcome);
}

void Operation::raise_with_self(const Error& error, nb::handle cause) {
  nb::object exception = to_exception(session_->engine->in_context(*transfer, error));
  exception.attr("transfer") = nb::cast(shared_from_this());
  if (cause) exception.attr("__cause__") = cause;
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

std::optional<std::string> Operation::peer() const {
  PeerPtr peer = transfer->done ? transfer->peer : session_->usable().peer_of(*transfer);
  if (!peer) return std::nullopt;
  return peer->role == Peer::Role::kOwner ? peer->address.redacted() : peer->text;
}

nb::typed<nb::dict, nb::str, nb::int_> Operation::routes() const {
  nb::dict routes;
  if (!transfer->done || transfer->error) return routes;
  const auto& [route, link_bytes, backends] = transfer->carriage;
  if (link_bytes || backends.empty()) routes[name_of(route)] = link_bytes;
  for (const auto& [backend, bytes] : backends) routes[to_str(backend)] = bytes;
  return routes;
}

}  // namespace tx
