// Waiting on many descriptors. Thread-safe; at most one thread at a time waits with a timeout.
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

  // Edge-triggered, both ways. An event may still come after its descriptor has closed, which is
  // why it carries a token and not a pointer. Tokens are not 0.
  void add(const Fd& fd, uint64_t token);

  std::span<const epoll_event> wait(Events& events, Duration timeout);

  // Ends every wait, now and later, until rearm(). It shows as an event with token 0.
  void interrupt();
  void rearm();

 private:
  void add_with(const Fd& fd, uint32_t events, uint64_t token);

  Fd epoll_;
  Fd interruption_;
};

}  // namespace tx
