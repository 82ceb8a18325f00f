// The methods of Operation that deal with its result and its references: collecting the result,
// putting a receive's message back for another receive, and releasing the tensors. operation.h
// explains these.
//
// Used under the GIL.
#include "python/array.h"
#include "python/operation.h"
#include "python/rebuild.h"
#include "python/threads.h"
#include "transport/common/cuda/stream.h"

namespace tx {

// Collects the outcome. Returns false if the transfer has not ended, or if it has to be matched
// again because an earlier message of its lane was put back. No Python code runs before the
// decision, so no other thread can collect the receive or put its message back meanwhile.
bool Operation::collect() {
  if (!transfer->done) return false;
  if (claim_ == Claim::kAbandoned) put_back(was_cancelled());
  if (claim_ == Claim::kResolved) return true;
  Engine& engine = *session_->engine;
  const bool is_live_receive = is_receive() && !engine.inherited();
  if (is_live_receive && claim_ == Claim::kOpen && engine.overtakes(*transfer) &&
      (transfer->error || copy_to_blocks())) {
    if (transfer->detached) register_unsettled();
    engine.match_again(transfer);
    return collect();
  }
  mark_written();
  if (!transfer->error) check_targets();
  if (is_live_receive) engine.collect(*transfer);
  claim_ = Claim::kResolved;
  return true;
}

// Checks that the tensors of `into` still have the memory that was written. share_memory_() copies
// a storage and then replaces it, so a write that ends in between is lost. Only the caller's own
// thread can be sure that no such replacement is pending.
void Operation::check_targets() {
  if (!wrote_) return;
  for (const auto& [node, given, tensor, storage, data] : references.targets) {
    if (!storage || storage == torch::storage_of(tensor).data) continue;
    into_error_ =
        Error(ErrorCode::kOther, "into", transfer->payload.manifest.path_to(node),
              " was given another storage (by set_ or .data) during the transfer, and the "
              "bytes went to its old one.");
    return;
  }
  if (std::ranges::none_of(transfer->payload.regions, &Region::has_moved)) return;
  // Nobody collects a forgotten receive, so its caller may have used the bytes before the move.
  if (claim_ == Claim::kForgotten) return;
  if (!is_receive() || !put_back(into_moved())) into_error_ = into_moved();
}

// For a receive that has filled `into`, but that wait_any() has not returned. As after a wait that
// has timed out, its caller may reuse `into` and then drop it, so a message that fits the budget
// gets a backup.
void Operation::keep_uncollected_message() {
  if (!is_receive() || !transfer->done || transfer->error || claim_ != Claim::kOpen ||
      !transfer->has_into() || session_->engine->inherited()) {
    return;
  }
  set_collection_in_doubt(true);
  const IncomingPtr& message = transfer->match;
  const bool is_on_host = std::ranges::none_of(transfer->payload.regions, &Region::on_gpu);
  if (message && is_on_host && session_->engine->fits_budget(*message)) message->back_up(nullptr);
}

// Copies a delivered message out of this receive's tensors into blocks of the pool, so that another
// receive can take it. Returns false if that cannot be done.
bool Operation::copy_to_blocks() {
  Engine& engine = *session_->engine;
  if (!engine.is_open()) return false;
  const auto error = error_of([&] { Receiver::copy_to_blocks(*transfer, cuda::download); });
  cuda::restore_capture_mode();
  if (error) engine.note_kept_message(*transfer, *error);
  return !error;
}

// Puts back the message of a receive that has ended, if it has one, and fails the receive with
// `why`. Returns false if the message cannot be put back, and so stays with this receive.
bool Operation::put_back(Error why) {
  const bool has_message = !transfer->error;
  if (has_message && !copy_to_blocks()) {
    if (claim_ == Claim::kAbandoned) claim_ = Claim::kOpen;
    return false;
  }
  mark_written();
  if (has_message) session_->engine->put_back(*transfer, std::move(why));
  claim_ = Claim::kResolved;
  return true;
}

void Operation::mark_written() {
  if (!std::exchange(transfer->wrote, false)) return;
  wrote_ = true;
  for (const auto& [node, given, tensor, storage, data] : references.targets) {
    if (storage) torch::mark_written(tensor);
  }
}

void Operation::settle() {
  const OperationPtr alive = shared_from_this();
  if (transfer->done) {
    mark_written();
    if (claim_ != Claim::kOpen || transfer->is_outgoing()) {
      const bool was_forgotten = claim_ == Claim::kForgotten;
      collect();
      if (was_forgotten) complete_into();
      drop_references();
    } else if (transfer->match && transfer->match->put_back && session_->engine->is_open()) {
      register_unsettled();  // another receive may take the message; this one then ends again
    } else {
      unregister();
    }
  }
  run_done_callbacks();
}

void Operation::run_done_callbacks() {
  for (const nb::object& wake : std::exchange(done_callbacks_, {}))
    call_python(wake, "__call__", {});
}

// Drops the tensors of an operation that has been collected, or that has nothing to collect.
void Operation::drop_references() {
  // Dropping a reference can run any Python code, so take them out first and drop them last.
  const OperationPtr alive = unregister();
  set_collection_in_doubt(false);
  transfer->payload.regions.clear();
  transfer->payload.fence.reset();
  if (transfer->match) transfer->match->finish();
  if (shared_references_ || transfer->output_device) {
    const MayRunPython allowed;
    std::exchange(shared_references_, nullptr);
    std::exchange(transfer->output_device, nullptr);
  }
  while (!references.objects.empty()) {
    nb::object last = std::move(references.objects.back());
    references.objects.pop_back();
  }
  run_done_callbacks();
}

void Operation::share_references() {
  transfer->payload.keep_alive = shared_references_ =
      share_with_core(std::exchange(references, {}));
}

bool Operation::clear() {
  constexpr size_t kLargestKept = 2 * MiB;
  if (!transfer->done || transfer.use_count() > 1 || registered_ ||
      transfer->payload.manifest.encoded_size() +
              std::max(transfer->message.head.size(), transfer->head.capacity()) >
          kLargestKept) {
    return false;
  }
  // use_count() is a relaxed load, so order what follows after the engine's last use of `transfer`.
  std::atomic_thread_fence(std::memory_order_acquire);
  transfer->clear();
  references.targets.clear();
  references.containers.clear();
  named_.reset();
  result_.reset();
  claim_ = Claim::kOpen;
  wrote_ = false;
  return true;
}

void Operation::register_unsettled() {
  if (!registered_) session_->unsettled.emplace(transfer->id, shared_from_this());
  registered_ = true;
}

OperationPtr Operation::unregister() {
  if (!std::exchange(registered_, false)) return nullptr;
  return std::move(session_->unsettled.extract(transfer->id).mapped());
}

// Returns the value of an operation that has been collected, or throws its error.
nb::object Operation::result() {
  if (transfer->error || into_error_) {
    drop_references();
    raise_failure();
  }
  if (result_) return result_;
  nb::object value = nb::none();
  if (is_receive() || transfer->kind == TransferKind::kFetch) value = rebuilt_or_raise();
  // Handle signals now, while the message can still be put back. Otherwise the interpreter would
  // run the handler just after the call returns, and an exception would lose the value.
  if (!transfer->detached) check_signals();
  if (!result_) result_ = std::move(value);  // another thread may have been quicker
  drop_references();
  if (transfer->match) {
    const MayRunPython allowed;
    std::exchange(transfer->match, nullptr);
  }
  return result_;
}

// Completes the containers of `into` that are targets, which rebuilding the value does. An
// error is ignored here, since a later wait tries again and raises it.
void Operation::complete_into() try {
  if (references.containers.empty() || transfer->error || into_error_ || result_) return;
  nb::object value = rebuilt();
  if (!result_) result_ = std::move(value);
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw;
}

nb::object Operation::rebuilt() {
  const IncomingPtr message = transfer->match;
  const Manifest& into = transfer->payload.manifest;
  return message ? rebuild(*message, into, references) : rebuild(into, references);
}

nb::object Operation::rebuilt_or_raise() {
  try {
    return rebuilt();
  } catch (const std::exception& cause) {
    auto* raised = dynamic_cast<const nb::python_error*>(&cause);
    if (raised && !raised->matches(PyExc_Exception)) throw;
    drop_references();
    raise_with_self(Error(ErrorCode::kOther, "The value arrived, but cannot be rebuilt here: ",
                          raised ? nb::str(raised->value()).c_str() : cause.what(),
                          ". The error's .transfer.wait() tries again."),
                    raised ? raised->value() : nb::handle());
  }
}

}  // namespace tx
