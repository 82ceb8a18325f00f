// File descriptors that no child process inherits, and helpers for forks and for system errors.
//
// A child that held one of this process's sockets would hide this process's death from its peers.
// O_CLOEXEC covers exec. For a fork without exec, every Fd is on a list that the child closes.
// Thread-safe.
#pragma once

#include <atomic>
#include <cerrno>
#include <functional>
#include <memory>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace tx {

class Fd {
 public:
  Fd() = default;
  // Calls `open` and owns the descriptor that it returns. No fork can happen between the two steps.
  // On a negative result the Fd is empty and errno is as `open` left it.
  explicit Fd(const std::function<int()>& open);
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// These fix the size of a memfd, and check that a peer has. If it could shrink, reading a mapping
// of it could raise SIGBUS.
bool seal_size(int memfd);
bool is_size_sealed(const Fd& memfd);

// A number that increases in the child at each fork. An object made under another generation has
// lost its descriptors and threads, and must be neither used nor destroyed.
unsigned fork_generation();

// Returns this process's singleton T, which is never destroyed, since threads may outlast main. A
// forked child gets a new T, because the parent's may have locks held and has lost its threads.
template <class T>
T& process_singleton() {
  struct Instance {
    const unsigned generation = fork_generation();
    T value;
  };
  static std::atomic<Instance*> instance = nullptr;
  for (Instance* known = instance;;) {
    if (known && known->generation == fork_generation()) return known->value;
    auto made = std::make_unique<Instance>();
    if (instance.compare_exchange_strong(known, made.get())) return made.release()->value;
  }
}

// Makes the error "Could not <action>: <reason>." from an errno. Running out of descriptors or
// memory is kLimitExceeded, and the text names the limit to raise.
Error os_error(std::string_view action, int code = errno);

}  // namespace tx
