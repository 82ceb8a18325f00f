// A stand-in for libnccl.so.2: non-blocking communicators of two ranks, with sends and receives.
// It shares the driver's lock, streams and violations.
#include <sys/random.h>

#include <cstdio>
#include <cstring>

#include "communicator.h"

namespace stand_in {
namespace {

constexpr size_t kOldestConfigSize = 24;  // that of 2.14, which ends with `blocking`
constexpr size_t kTypeSizes[ncclNumTypes] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
constexpr char kIdPrefix[] = "stand-in-nccl-";

// Never destroyed: a caller's thread may outlast main.
auto& communicators =
    *std::make_unique<std::map<ncclComm_t, std::shared_ptr<Communicator>>>().release();

thread_local int group_depth = 0;
thread_local std::map<ncclComm_t, Group> open_groups;
thread_local ncclResult_t group_error = ncclSuccess;
thread_local std::weak_ptr<Communicator> last_used;

ncclResult_t nccl_call(const std::function<void()>& body, const char* name = __builtin_FUNCTION()) {
  return ncclResult_t(attempt(name, [&] {
    try {
      body();
    } catch (const Error& error) {
      if (error.violation) Communicator::last_error = error.violation;
      throw Error{error.code < ncclNumResults ? error.code : ncclUnhandledCudaError,
                  error.violation};
    }
  }));
}

Communicator& communicator_of(ncclComm_t handle) {
  require(driver.initialized, ncclUnhandledCudaError);
  require(communicators.contains(handle), ncclInvalidArgument, "that is no live communicator");
  return *communicators.at(handle);
}

void check(const ncclConfig_t* config) {
  require(config, ncclInvalidUsage, "with no config, the communicator would block");
  require(config->magic == NCCL_API_MAGIC && config->size >= kOldestConfigSize, ncclInvalidArgument,
          "the config was not initialized as NCCL_CONFIG_INITIALIZER does it");
  // NCCL gives defaults to the fields that are newer than the version, and reads the others.
  require(config->version >= NCCL_VERSION(2, 14, 0) &&
              (config->version < NCCL_VERSION(2, 17, 0) || config->size > kOldestConfigSize),
          ncclInvalidArgument, "the config's version does not fit its size");
  require(config->blocking == 0, ncclInvalidUsage,
          "a blocking communicator cannot be aborted safely");
}

// Before 2.27, NCCL keeps the state of a group that is in progress in the calling thread.
void require_no_group_in_progress() {
  const auto last = last_used.lock();
  require(!last || !last->in_progress(), ncclInvalidUsage,
          "the thread has another communicator's operation in progress");
}

void submit_groups() {
  auto groups = std::exchange(open_groups, {});
  const ncclResult_t error = std::exchange(group_error, ncclSuccess);
  require(error == ncclSuccess, error);
  for (auto& [handle, group] : groups) {
    communicator_of(handle).submit(std::move(group));
    last_used = communicators.at(handle);
  }
  require(groups.empty(), ncclInProgress);
}

ncclResult_t post(Batch Group::* batch, const void* buffer, size_t count, ncclDataType_t type,
                  int peer, ncclComm_t handle, CUstream stream_handle,
                  const char* name = __builtin_FUNCTION()) {
  auto body = [&] {
    Communicator& communicator = communicator_of(handle);
    communicator.require_ready();
    require_no_group_in_progress();
    require(peer == 1 - communicator.rank, ncclInvalidArgument, "the peer is not the other rank");
    require(size_t(type) < ncclNumTypes, ncclInvalidArgument, "no such type");
    const size_t size = count * kTypeSizes[type];
    if (size) device_bytes(CUdeviceptr(buffer), size, &communicator.context);
    const auto stream = stream_of(stream_handle);
    require(stream->context == &communicator.context, ncclUnhandledCudaError,
            "the stream is of another device");
    Group& group = open_groups.try_emplace(handle, Group{stream}).first->second;
    require(group.stream == stream, ncclInvalidUsage, "the stand-in takes one stream in a group");
    (group.*batch).add(CUdeviceptr(buffer), size);
    if (group_depth == 0) submit_groups();
  };
  const ncclResult_t result = nccl_call(body, name);
  if (group_depth > 0 && result != ncclSuccess) group_error = result;
  return result;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  return nccl_call([&] { *version = NCCL_VERSION_CODE; });
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr const char* kTexts[] = {"no error",
                                    "unhandled cuda error",
                                    "unhandled system error",
                                    "internal error",
                                    "invalid argument",
                                    "invalid usage",
                                    "remote process exited or there was a network error",
                                    "NCCL operation in progress"};
  return size_t(result) < std::size(kTexts) ? kTexts[result] : "unknown result code";
}

const char* ncclGetLastError(ncclComm_t) {
  std::lock_guard lock(driver.mutex);
  return Communicator::last_error;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return nccl_call([&] {
    unsigned long long random;
    require(getrandom(&random, sizeof random, 0) == sizeof random, ncclSystemError);
    *id = {};
    std::snprintf(id->internal, sizeof id->internal, "%s%llx", kIdPrefix, random);
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  *handle = nullptr;
  return nccl_call([&] {
    require(driver.initialized, ncclUnhandledCudaError);
    check(config);
    require(ranks == 2 && (rank == 0 || rank == 1), ncclInvalidArgument, "not one of two ranks");
    require(!std::strncmp(id.internal, kIdPrefix, std::strlen(kIdPrefix)), ncclSystemError);
    require_no_group_in_progress();
    *handle = add(communicators, std::make_shared<Communicator>(id, rank));
    last_used = communicators.at(*handle);
    driver.communicators = communicators.size();
    throw Error{ncclInProgress};
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  return nccl_call([&] { *state = communicator_of(handle).poll(); });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  return nccl_call([&] {
    if (!handle) return;
    communicator_of(handle).abort();
    communicators.erase(handle);
    driver.communicators = communicators.size();
  });
}

ncclResult_t ncclGroupStart() {
  return nccl_call([] { ++group_depth; });
}

ncclResult_t ncclGroupEnd() {
  const bool was_open = group_depth > 0;
  if (was_open) --group_depth;  // even if a test makes the call fail
  const ncclResult_t result = nccl_call([&] {
    require(was_open, ncclInvalidUsage, "no group is open");
    if (group_depth == 0) submit_groups();
  });
  if (group_depth == 0) open_groups.clear();
  return result;
}

ncclResult_t ncclSend(const void* buffer, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return post(&Group::sends, buffer, count, type, peer, handle, stream);
}

ncclResult_t ncclRecv(void* buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return post(&Group::receives, buffer, count, type, peer, handle, stream);
}

}  // extern "C"
}  // namespace stand_in
