// The part of an Operation that follows its end: collecting it, or putting its message back.
#include "python/array.h"
#include "python/operation.h"
#include "python/rebuild.h"
#include "python/threads.h"
#include "transport/common/cuda/stream.h"

namespace tx {

// False if it has not ended, or has to wait for an earlier message. No Python runs until it has
// decided, so no other thread can collect it or put its message back meanwhile.
bool Operation::collect() {
  if (!transfer->done) return false;
  if (claim_ == Claim::kAbandoned) put_back(was_cancelled());
  if (claim_ == Claim::kSettled) return true;
  Engine& engine = *session_->engine;
  const bool is_ours = is_receive() && !engine.inherited();
  if (is_ours && claim_ == Claim::kOpen && engine.overtakes(*transfer) &&
      (transfer->error || copy_to_blocks())) {
    if (transfer->detached) register_unsettled();
    engine.match_again(transfer);
    return collect();
  }
  mark_written();
  if (!transfer->error) check_targets();
  if (is_ours) engine.collect(*transfer);
  claim_ = Claim::kSettled;
  return true;
}

// share_memory_() copies a storage and then replaces it, so a write that ends in between is lost.
// Only the caller's own thread can tell that the replacement has not happened yet.
void Operation::check_targets() {
  if (!wrote_) return;
  for (const auto& [node, tensor, storage, data] : references.targets) {
    if (!storage || storage == torch::storage_of(tensor).data) continue;
    into_error_ =
        Error(ErrorCode::kOther, "into", transfer->payload.manifest.path_to(node),
              " was given another storage (by set_ or .data) during the transfer, and the "
              "bytes went to its old one.");
    return;
  }
  if (std::ranges::none_of(transfer->payload.regions, &Region::has_moved)) return;
  if (claim_ == Claim::kForgotten) return;  // its caller may have seen the bytes, and moved on
  if (!is_receive() || !put_back(into_moved())) into_error_ = into_moved();
}

// Makes the message of a receive that has succeeded fit for another receive, if that can be done.
bool Operation::copy_to_blocks() {
  Engine& engine = *session_->engine;
  if (!engine.is_open()) return false;
  const auto error = error_of([&] { Receiver::copy_to_blocks(*transfer, cuda::download); });
  cuda::restore_capture_mode();
  if (error) engine.note_kept_message(*transfer, *error);
  return !error;
}

// For a receive that has ended. False if it has a message, and keeps it.
bool Operation::put_back(Error why) {
  const bool has_message = !transfer->error;
  if (has_message && !copy_to_blocks()) {
    if (claim_ == Claim::kAbandoned) claim_ = Claim::kOpen;
    return false;
  }
  mark_written();
  if (has_message) session_->engine->put_back(*transfer, std::move(why));
  claim_ = Claim::kSettled;
  return true;
}

void Operation::mark_written() {
  if (!std::exchange(transfer->wrote, false)) return;
  wrote_ = true;
  for (const auto& [node, tensor, storage, data] : references.targets) {
    if (storage) torch::mark_written(tensor);
  }
}

void Operation::settle() {
  const OperationPtr alive = shared_from_this();
  if (transfer->done) {
    mark_written();
    if (claim_ != Claim::kOpen || transfer->kind == TransferKind::kSend) {
      const bool was_forgotten = claim_ == Claim::kForgotten;
      collect();
      if (was_forgotten) complete_into();
      let_go();
    } else if (transfer->match && transfer->match->put_back && session_->engine->is_open()) {
      register_unsettled();  // another receive may take its message, and then it ends again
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

// For an operation that has been collected, or that has nothing to collect.
void Operation::let_go() {
  // Dropping a reference can run any Python code, so take them out first and drop them last.
  const OperationPtr alive = unregister();
  set_in_doubt(false);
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
  constexpr size_t kLargestKept = 256 * KiB;
  if (!transfer->done || transfer.use_count() > 1 || registered_ ||
      transfer->payload.manifest.encoded_size() +
              std::max(transfer->message.head.size(), transfer->head.capacity()) >
          kLargestKept) {
    return false;
  }
  std::atomic_thread_fence(std::memory_order_acquire);  // after the engine's last reference went
  transfer->clear();
  references.targets.clear();
  references.tensordicts.reset();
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

// For an operation that has been collected.
nb::object Operation::result() {
  if (transfer->error || into_error_) {
    let_go();
    throw failure();
  }
  if (result_) return result_;
  nb::object value = nb::none();
  if (is_receive() || transfer->kind == TransferKind::kFetch) value = rebuilt_or_raise();
  // The interpreter would handle a signal next, with the value on its stack.
  if (!transfer->detached) check_signals();
  if (!result_) result_ = std::move(value);  // another thread may have been quicker
  let_go();
  if (transfer->match) {
    const MayRunPython allowed;
    std::exchange(transfer->match, nullptr);
  }
  return result_;
}

// A TensorDict's non-tensor entries are written as the value is rebuilt. If that fails, a wait
// tries again and raises.
void Operation::complete_into() try {
  if (!references.tensordicts || transfer->error || into_error_ || result_) return;
  nb::object value = rebuilt();
  if (!result_) result_ = std::move(value);
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw;
}

nb::object Operation::rebuilt() {
  const IncomingPtr message = transfer->match;
  nb::object value =
      message ? rebuild(*message, references) : rebuild(transfer->payload.manifest, references);
  if (references.tensordicts) {
    call_python("tensorxfer._values.containers", "update_non_tensors",
                nb::make_tuple(references.tensordicts, value));
  }
  return value;
}

nb::object Operation::rebuilt_or_raise() {
  try {
    return rebuilt();
  } catch (const std::exception& cause) {
    auto* raised = dynamic_cast<const nb::python_error*>(&cause);
    if (raised && !raised->matches(PyExc_Exception)) throw;
    let_go();
    raise_with_self(Error(ErrorCode::kOther, "The value arrived, but cannot be rebuilt here: ",
                          raised ? nb::str(raised->value()).c_str() : cause.what(),
                          ". The error's .transfer.wait() tries again."),
                    raised ? raised->value() : nb::handle());
  }
}

}  // namespace tx
