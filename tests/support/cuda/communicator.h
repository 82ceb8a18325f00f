// One rank of an NCCL communicator. Use it under the driver's lock.
//
// Work that NCCL does on its own threads happens here only when the caller polls the state, which
// is the latest moment that NCCL's contract allows.
#pragma once

#include <sys/un.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "channel.h"
#include "streams.h"

// nccl.h takes only two types from the runtime's headers, which need more than their wheel has.
#define __CUDA_RUNTIME_H__
#define __CUDA_FP16_H__
using cudaEvent_t = CUevent;
using cudaStream_t = CUstream;
#include <nccl.h>

namespace stand_in {

struct Hello {
  int gpu;
  char host[124];
};

// The operations that one ncclGroupEnd submits to a communicator.
struct Group {
  std::shared_ptr<Stream> stream;
  Batch sends, receives;
};

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(const ncclUniqueId& id, int rank) : context(current_context()), rank(rank) {
    const char* host = std::getenv("NCCL_HOSTID");
    local_hello_.gpu = context.gpu;
    std::snprintf(local_hello_.host, sizeof local_hello_.host, "%s", host ? host : "");
    std::strncpy(address_.sun_path + 1, id.internal, sizeof address_.sun_path - 2);  // abstract
    if (rank != 0) return;
    listener_ = make_socket();
    require(bind(listener_.get(), address(), sizeof address_) == 0 && !listen(listener_.get(), 2),
            ncclInvalidUsage, "the id is in use");
  }

  // Advances the pending operation. The first poll of an operation never reports success.
  ncclResult_t poll() {
    if (state_ != ncclInProgress || !std::exchange(asked_, true)) return state_;
    if (group_ ? launch() : connect() && greet()) state_ = ncclSuccess;
    return state_;
  }

  bool in_progress() const { return state_ == ncclInProgress; }

  void require_ready() {
    require(state_ != ncclInProgress, ncclInvalidArgument,
            "the communicator was used before its last operation returned ncclSuccess");
    require(state_ == ncclSuccess, state_);
  }

  void submit(Group group) {
    group_ = std::move(group);
    state_ = ncclInProgress;
    asked_ = false;
  }

  // A group that is already on a stream ends, with no effect, when the stream reaches it.
  void abort() { fail(ncclInvalidUsage, last_error); }

  Context& context;
  const int rank;
  static inline const char* last_error = "";

 private:
  static Socket make_socket() { return Socket(socket(AF_UNIX, SOCK_STREAM | kSocketFlags, 0)); }
  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&address_); }
  Socket& outgoing() { return sockets_[rank]; }
  Socket& incoming() { return sockets_[1 - rank]; }

  void fail(ncclResult_t state, const char* why) {
    state_ = state;
    last_error = why;
    listener_ = Socket();
    for (Socket& socket : sockets_) socket = Socket();
  }

  bool connect() {
    for (Socket& socket : sockets_) {
      if (socket) continue;
      if (rank == 0) {
        socket = Socket(accept4(listener_.get(), nullptr, nullptr, kSocketFlags));
      } else if (Socket made = make_socket(); !::connect(made.get(), address(), sizeof address_)) {
        socket = std::move(made);
      }
      if (!socket) return false;
    }
    listener_ = Socket();
    return true;
  }

  bool greet() {
    if (!outgoing().write(&local_hello_, sizeof local_hello_, hello_written_)) return false;
    if (!incoming().read(&peer_hello_, sizeof peer_hello_, hello_read_)) return false;
    if (std::memcmp(&local_hello_, &peer_hello_, sizeof local_hello_) != 0) return true;
    fail(ncclInvalidUsage, "Duplicate GPU detected : rank 0 and rank 1 both on one CUDA device");
    return false;
  }

  // NCCL connects the ranks at their first operation, so that launch waits for the peer's first.
  bool launch() {
    char byte = 0;
    if (!outgoing().write(&byte, 1, first_written_) || !incoming().read(&byte, 1, first_read_)) {
      return false;
    }
    if (driver.loads_before_launches && !is_idle(context)) return false;
    auto step = [self = shared_from_this(), group = *group_]() mutable { return self->run(group); };
    // A communicator runs one group at a time, whatever their streams.
    latest_ = enqueue(group_->stream, {"an NCCL group", step, {latest_}});
    group_.reset();
    return true;
  }

  bool run(Group& group) {
    if (!outgoing()) return true;  // the communicator has failed, or was aborted
    try {
      const bool received = group.receives.receive(incoming());
      return group.sends.send(outgoing()) && received;
    } catch (const Error& error) {
      fail(ncclInvalidUsage, error.violation);
      throw;
    }
  }

  static constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

  sockaddr_un address_{AF_UNIX};
  Socket listener_, sockets_[2];  // by the rank that sends
  Hello local_hello_{}, peer_hello_{};
  size_t hello_written_ = 0, hello_read_ = 0, first_written_ = 0, first_read_ = 0;
  ncclResult_t state_ = ncclInProgress;
  bool asked_ = false;
  std::optional<Group> group_;  // submitted, and not yet on its stream
  Position latest_;
};

}  // namespace stand_in
