// The state of the stand-in libcuda.so.1, and the wrapper that every entry point runs in.
//
// One lock guards all of it. An entry point holds the lock except while it waits, and so does the
// thread that runs the streams.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace stand_in {

// Thrown to end a call with a CUresult or an ncclResult_t. `violation` says how the caller broke a
// rule, and is recorded. It is null for a failure that a correct program has to expect.
struct Error {
  int code;
  const char* violation = nullptr;
};

inline void require(bool condition, int code, const char* violation = nullptr) {
  if (!condition) throw Error{code, violation};
}

struct Stream;

// A position in a stream: just after its first `count` work items.
struct Position {
  std::shared_ptr<Stream> stream;
  uint64_t count = 0;
};

// A device and its primary context. There are no other contexts.
struct Context {
  int ordinal;
  int gpu;  // the same in every process, whatever CUDA_VISIBLE_DEVICES says
  int references = 0;
  uint64_t id = 0;  // changes each time that the context is created
  std::shared_ptr<Stream> legacy_stream;
  std::map<pthread_t, std::shared_ptr<Stream>> per_thread_streams;
};

struct Event {
  Context* context;
  Position position;
};

struct Module {
  bool has_kernel(const std::string& name) const {
    return ptx.find(".entry " + name + "(") != ptx.npos;
  }

  Context* context;
  std::string ptx;
};

// A range of addresses that the driver knows.
struct Block {
  enum Kind { kPlain, kPooled, kImported, kRegistered, kHostAllocated };

  Kind kind;
  Context* context;
  CUdeviceptr start;
  size_t size;
  std::shared_ptr<std::byte> bytes;  // the backing memory; null for the caller's own memory
  uint64_t id = 0;
  int references = 1;  // 0 once a free is queued; an import counts each open of its handle
  int segment = -1;    // of System V shared memory, once it is exported or imported
  int exporter = 0;    // of an imported block: the process, and the address that it has there
  CUdeviceptr exported_at = 0;

  bool holds(CUdeviceptr address, size_t count) const {
    return address - start < size && count <= size - (address - start);
  }
};
using Blocks = std::map<CUdeviceptr, Block>;  // by start

struct Refusal {
  int code, times;
};

struct Driver {
  std::mutex mutex;
  bool initialized = false;
  uint64_t last_id = 0x1000;  // above the handles of the default streams

  std::vector<Context> contexts;
  std::map<CUstream, std::shared_ptr<Stream>> streams;
  std::map<CUevent, Event> events;
  std::map<CUmodule, Module> modules;
  Blocks device_memory, pins;
  size_t communicators = 0;

  // Tests read these.
  std::map<std::string_view, size_t> calls;
  std::map<std::string_view, size_t> calls_without_context;
  std::vector<std::string> violations;
  // Tests set these.
  std::map<std::string, Refusal, std::less<>> refusals;
  std::set<std::string, std::less<>> held;  // names of work that may not run
  bool loads_before_launches = false;       // of NCCL's kernels
  size_t capacity = size_t{16} << 30;       // of each device
  Context* default_context = nullptr;       // of the threads that have none
  size_t exclusive_unit = 1;                // two pins cannot share a unit of this many bytes
  size_t visible_unit = 1;  // all of a unit that a pin touches is reported as pinned
};

// Never destroyed: UCX calls the driver while the process exits.
inline Driver& driver = *std::make_unique<Driver>().release();

// Counts a call and runs `body` under the lock, unless a test has asked for the call to fail.
// Returns the code of the Error that `body` throws, or 0.
int attempt(const char* name, const std::function<void()>& body);
// Like `attempt`, for the calls that need cuInit.
CUresult call(const std::function<void()>& body, const char* name = __builtin_FUNCTION());
void record(const char* name, const Error& error);

// Handles are never reused, so a stale one is always caught.
template <class Handle, class Object>
Handle add(std::map<Handle, Object>& table, Object object) {
  return table.emplace(reinterpret_cast<Handle>(++driver.last_id), std::move(object)).first->first;
}

template <class Handle, class Object>
Object& find(std::map<Handle, Object>& table, Handle handle) {
  require(table.contains(handle), CUDA_ERROR_INVALID_HANDLE, "the handle is not a live one");
  return table.at(handle);
}

template <class Handle, class Object>
void remove(std::map<Handle, Object>& table, Handle handle) {
  require(table.erase(handle), CUDA_ERROR_INVALID_HANDLE, "the handle is not a live one");
}

std::vector<Context> visible_devices();
Context& context_of(CUdevice device);
Context& current_context();
bool has_context();

}  // namespace stand_in
