// The wrapper around every entry point, cuInit, and the names of errors.
#include "driver.h"

#include <pthread.h>

#include "streams.h"

namespace stand_in {
namespace {

bool forked = false;

void disable_in_child() {
  std::construct_at(&driver.mutex);  // the thread that held it may not exist in the child
  driver.initialized = false;
  forked = true;
}

struct Description {
  CUresult code;
  const char *name, *text;
};

#define DESCRIBE(code, text) {code, #code, text}
constexpr Description kDescriptions[] = {
    DESCRIBE(CUDA_SUCCESS, "no error"),
    DESCRIBE(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    DESCRIBE(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    DESCRIBE(CUDA_ERROR_NOT_INITIALIZED, "initialization error"),
    DESCRIBE(CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"),
    DESCRIBE(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"),
    DESCRIBE(CUDA_ERROR_INVALID_CONTEXT, "invalid device context"),
    DESCRIBE(CUDA_ERROR_MAP_FAILED, "mapping of buffer object failed"),
    DESCRIBE(CUDA_ERROR_ALREADY_MAPPED, "resource already mapped"),
    DESCRIBE(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, "peer access is not supported"),
    DESCRIBE(CUDA_ERROR_INVALID_PTX, "a PTX JIT compilation failed"),
    DESCRIBE(CUDA_ERROR_JIT_COMPILER_NOT_FOUND, "PTX JIT compiler library not found"),
    DESCRIBE(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "the PTX is of an unsupported version"),
    DESCRIBE(CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"),
    DESCRIBE(CUDA_ERROR_NOT_FOUND, "named symbol not found"),
    DESCRIBE(CUDA_ERROR_NOT_READY, "device not ready"),
    DESCRIBE(CUDA_ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    DESCRIBE(CUDA_ERROR_CONTEXT_IS_DESTROYED, "context is destroyed"),
    DESCRIBE(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
             "part or all of the requested memory range is already mapped"),
    DESCRIBE(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "the memory range is not registered"),
    DESCRIBE(CUDA_ERROR_LAUNCH_FAILED, "unspecified launch failure"),
    DESCRIBE(CUDA_ERROR_NOT_PERMITTED, "operation not permitted"),
    DESCRIBE(CUDA_ERROR_NOT_SUPPORTED, "operation not supported"),
    DESCRIBE(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
             "operation not permitted when stream is capturing"),
    DESCRIBE(CUDA_ERROR_UNKNOWN, "unknown error"),
};

const Description& describe(CUresult code) {
  for (const Description& description : kDescriptions) {
    if (description.code == code) return description;
  }
  throw Error{CUDA_ERROR_INVALID_VALUE};
}

}  // namespace

void record(const char* name, const Error& error) {
  if (error.violation) driver.violations.push_back(std::string(name) + ": " + error.violation);
}

int attempt(const char* name, const std::function<void()>& body) {
  std::lock_guard lock(driver.mutex);
  ++driver.calls[name];
  if (!has_context()) ++driver.calls_without_context[name];
  if (auto found = driver.refusals.find(name);
      found != driver.refusals.end() && found->second.times) {
    Refusal& refusal = found->second;
    if (refusal.times > 0) --refusal.times;
    return refusal.code;
  }
  try {
    body();
    return 0;
  } catch (const Error& error) {
    record(name, error);
    return error.code;
  }
}

CUresult call(const std::function<void()>& body, const char* name) {
  return CUresult(attempt(name, [&] {
    require(driver.initialized, CUDA_ERROR_NOT_INITIALIZED);
    body();
  }));
}

extern "C" {

CUresult cuInit(unsigned flags) {
  return CUresult(attempt(__func__, [&] {
    require(!forked, CUDA_ERROR_NOT_INITIALIZED);
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags are not 0");
    if (driver.initialized) return;
    driver.contexts = visible_devices();
    require(!driver.contexts.empty(), CUDA_ERROR_NO_DEVICE);
    pthread_atfork(nullptr, nullptr, disable_in_child);
    start_running_streams();
    driver.initialized = true;
  }));
}

CUresult cuDriverGetVersion(int* version) {
  return CUresult(attempt(__func__, [&] { *version = CUDA_VERSION; }));
}

CUresult cuGetErrorName(CUresult code, const char** name) {
  *name = nullptr;
  return CUresult(attempt(__func__, [&] { *name = describe(code).name; }));
}

CUresult cuGetErrorString(CUresult code, const char** text) {
  *text = nullptr;
  return CUresult(attempt(__func__, [&] { *text = describe(code).text; }));
}

// The body of every entry point that UCX only has to link with: see build.py.
int stand_in_unsupported(const char* name) {
  return attempt(name, [] { throw Error{CUDA_ERROR_NOT_SUPPORTED}; });
}

}  // extern "C"
}  // namespace stand_in
