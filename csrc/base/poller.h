// Waits on many descriptors, with epoll.
// Thread-safe; at most one thread at a time waits with a timeout.
#pragma once

#include <sys/epoll.h>

#include <array>
#include <span>

#include "base/clock.h"
#include "base/fd.h"

namespace tx {

class Poller {
 public:
  using Events = std::array<epoll_event, 64>;

  Poller();

  // Adds a descriptor, edge-triggered, for both reading and writing. An event may still come after
  // its descriptor has closed, so it carries a token and not a pointer. The token must not be 0.
  void add(const Fd& fd, uint64_t token);

  std::span<const epoll_event> wait(Events& events, Duration timeout);

  // Makes the current wait and all later ones return at once, with an event whose token is 0, until
  // rearm() is called.
  void interrupt();
  void rearm();

 private:
  void add_with(const Fd& fd, uint32_t events, uint64_t token);

  Fd epoll_;
  Fd interruption_;
};

}  // namespace tx
