// Primary contexts: their reference counts, and each thread's context stack.
#include "streams.h"

namespace stand_in {
namespace {

// The stack has no destructor, because UCX calls the driver while the process exits.
thread_local struct {
  Context* contexts[64];
  size_t depth;

  Context* top() const { return depth ? contexts[depth - 1] : driver.default_context; }
  void push(Context& context) {
    require(depth < std::size(contexts), CUDA_ERROR_INVALID_VALUE, "pushes are not popped");
    contexts[depth++] = &context;
  }
} stack;

CUcontext handle_of(Context* context) { return reinterpret_cast<CUcontext>(context); }

Context& from_handle(CUcontext handle) {
  for (Context& context : driver.contexts) {
    if (handle == handle_of(&context)) return context;
  }
  throw Error{CUDA_ERROR_INVALID_CONTEXT, "that is not a context"};
}

void destroy_all_in(Context& context) {
  auto is_in_it = [&](const auto& entry) { return entry.second.context == &context; };
  std::erase_if(driver.streams, [&](auto& entry) { return entry.second->context == &context; });
  std::erase_if(driver.events, is_in_it);
  std::erase_if(driver.modules, is_in_it);
  std::erase_if(driver.device_memory, is_in_it);
  std::erase_if(driver.pins, is_in_it);
}

}  // namespace

bool has_context() { return stack.top(); }

Context& current_context() {
  require(stack.top(), CUDA_ERROR_INVALID_CONTEXT, "no context is current");
  require(stack.top()->references, CUDA_ERROR_CONTEXT_IS_DESTROYED, "the context was released");
  return *stack.top();
}

extern "C" {

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return call([&] {
    *active = context_of(device).references > 0;
    *flags = 0;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return call([&] {
    Context& context = context_of(device);
    if (context.references++ == 0) context.id = ++driver.last_id;
    *handle = handle_of(&context);
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return call([&] {
    Context& context = context_of(device);
    if (context.references == 1) synchronize(context);
    require(context.references, CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
    if (--context.references == 0) destroy_all_in(context);
  });
}

CUresult cuCtxPushCurrent(CUcontext handle) {
  return call([&] { stack.push(from_handle(handle)); });
}

CUresult cuCtxPopCurrent(CUcontext* handle) {
  return call([&] {
    require(stack.depth, CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    if (handle) *handle = handle_of(stack.top());
    --stack.depth;
  });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return call([&] {
    Context* context = handle ? &from_handle(handle) : nullptr;
    if (stack.depth) --stack.depth;
    if (context) stack.push(*context);
  });
}

CUresult cuCtxSynchronize() {
  return call([] { synchronize(current_context()); });
}

// Callers use the functions below to test for a current context, so having none is no violation.

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return call([&] { *handle = handle_of(stack.top()); });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return call([&] {
    require(stack.top(), CUDA_ERROR_INVALID_CONTEXT);
    *device = current_context().ordinal;
  });
}

CUresult cuCtxGetFlags(unsigned* flags) {
  return call([&] {
    require(stack.top(), CUDA_ERROR_INVALID_CONTEXT);
    *flags = 0;
  });
}

CUresult cuCtxGetId(CUcontext handle, unsigned long long* id) {
  return call([&] {
    require(handle || stack.top(), CUDA_ERROR_INVALID_CONTEXT);
    *id = (handle ? from_handle(handle) : current_context()).id;
  });
}

}  // extern "C"
}  // namespace stand_in
