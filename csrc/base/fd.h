// Descriptors that no child process keeps.
//
// A child that held one of our sockets would hide this process's death from its peers. O_CLOEXEC
// covers exec; for a bare fork, every Fd is on a list that the child closes. Thread-safe.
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
  // Owns what `open` returns, with no moment at which a fork could miss it. On a negative result
  // the Fd is empty and errno is as `open` left it.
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

// Differs between a process and its forked children. An object made under another generation has
// lost its descriptors and threads, and must be neither used nor destroyed.
unsigned fork_generation();

// The one T of this process. It is never destroyed, since threads may outlast main. A forked child
// gets a new one: the parent's locks may be held, and its threads are gone.
template <class T>
T& of_this_process() {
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

// "Could not <action>: <reason>." Exhaustion is kLimitExceeded, and names the limit to raise.
Error os_error(std::string_view action, int code = errno);

}  // namespace tx
