#include "transport/common/cuda/context.h"

#include <map>

#include "base/fd.h"

namespace tx::cuda {
namespace {

thread_local bool relaxed = false;
thread_local int original_capture_mode;

struct Contexts {
  std::mutex mutex;
  std::map<int, std::weak_ptr<Context>> by_ordinal;
};

}  // namespace

ContextPtr Context::of(int ordinal) {
  Contexts& contexts = process_singleton<Contexts>();
  std::lock_guard lock(contexts.mutex);
  ContextPtr context = contexts.by_ordinal[ordinal].lock();
  if (!context) contexts.by_ordinal[ordinal] = context = std::make_shared<Context>(ordinal);
  return context;
}

Context::Context(int ordinal) : generation_(fork_generation()) {
  unsigned flags;
  int active;
  TX_CUDA(cuDeviceGet, &device_, ordinal);
  TX_CUDA(cuDevicePrimaryCtxGetState, device_, &flags, &active);
  if (!active) throw Error(ErrorCode::kBackendUnavailable, "cuda:", ordinal, " is not in use");
  TX_CUDA(cuDevicePrimaryCtxRetain, &handle_, device_);
}

Context::~Context() {
  if (!is_valid()) return;
  for (Handle event : spare_events_) api().cuEventDestroy_v2(event);
  api().cuDevicePrimaryCtxRelease_v2(device_);
}

bool Context::is_valid() const { return generation_ == fork_generation(); }

Handle Context::take_event() {
  std::lock_guard lock(mutex_);
  Handle event;
  if (spare_events_.empty()) return TX_CUDA(cuEventCreate, &event, kUntimedEvent), event;
  event = spare_events_.back();
  spare_events_.pop_back();
  return event;
}

void Context::return_event(Handle event) {
  if (!is_valid()) return;
  std::lock_guard lock(mutex_);
  if (error_of([&] { spare_events_.push_back(event); })) api().cuEventDestroy_v2(event);
}

// A failure is ignored here, since the driver call that needs the context then fails too.
Context::Scope::Scope(const Context& context) {
  Handle current = nullptr;
  api().cuCtxGetCurrent(&current);
  pushed_ = current != context.handle_ && api().cuCtxPushCurrent_v2(context.handle_) == kSuccess;
}

Context::Scope::~Scope() {
  Handle popped;
  if (pushed_) api().cuCtxPopCurrent_v2(&popped);
}

void relax_capture_mode() {
  if (relaxed) return;
  api().cuThreadExchangeStreamCaptureMode(&(original_capture_mode = kRelaxedCapture));
  relaxed = true;
}

void restore_capture_mode() {
  if (std::exchange(relaxed, false))
    api().cuThreadExchangeStreamCaptureMode(&original_capture_mode);
}

Owned<Handle> make_stream(ContextPtr context) {
  auto make = [](Handle* stream) { TX_CUDA(cuStreamCreate, stream, kNonBlockingStream); };
  return {std::move(context), make, &Api::cuStreamDestroy_v2};
}

Owned<Address> allocate(ContextPtr context, size_t size) {
  auto make = [&](Address* memory) { TX_CUDA(cuMemAlloc_v2, memory, size); };
  return {std::move(context), make, &Api::cuMemFree_v2};
}

Owned<Handle> load_module(ContextPtr context, const char* ptx) {
  auto load = [&](Handle* module) { TX_CUDA(cuModuleLoadData, module, ptx); };
  return {std::move(context), load, &Api::cuModuleUnload};
}

EventFence::~EventFence() {
  for (const auto& [context, event] : events_) context->return_event(event);
}

void EventFence::add(ContextPtr context, Handle stream) {
  events_.reserve(events_.size() + 1);
  const Handle event = context->take_event();
  events_.emplace_back(std::move(context), event);
  TX_CUDA(cuEventRecord, event, stream);
}

bool EventFence::passed() const {
  relax_capture_mode();
  for (const auto& [context, event] : events_) {
    const Result result = api().cuEventQuery(event);
    if (result == kNotReady) return false;
    check("cuEventQuery", result);
  }
  return true;
}

void EventFence::wait() const {
  relax_capture_mode();
  // The result is ignored: cuEventSynchronize fails only if the work has ended too.
  for (const auto& [context, event] : events_) api().cuEventSynchronize(event);
}

bool is_capturing(Handle stream) {
  int status = kNotCapturing;
  // The default stream returns an error while a stream that it synchronises with is capturing.
  return api().cuStreamIsCapturing(stream, &status) == kImplicitCapture || status != kNotCapturing;
}

bool is_idle(Handle stream) {
  relax_capture_mode();
  return api().cuStreamQuery(stream) == kSuccess;
}

}  // namespace tx::cuda
