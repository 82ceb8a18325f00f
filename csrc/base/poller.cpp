#include "base/poller.h"

#include <sys/eventfd.h>

#include <algorithm>

namespace tx {

Poller::Poller()
    : epoll_([] { return epoll_create1(EPOLL_CLOEXEC); }),
      interruption_([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }) {
  if (!epoll_ || !interruption_) throw os_error("create a poller");
  add_with(interruption_, EPOLLIN, 0);
}

void Poller::add(const Fd& fd, uint64_t token) {
  add_with(fd, EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, token);
}

void Poller::add_with(const Fd& fd, uint32_t events, uint64_t token) {
  epoll_event event{events, {.u64 = token}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd.get(), &event)) throw os_error("poll a socket");
}

std::span<const epoll_event> Poller::wait(Events& events, Duration timeout) {
  auto rounded = std::chrono::ceil<std::chrono::milliseconds>(std::max(timeout, Duration(0)));
  int count = epoll_wait(epoll_.get(), events.data(), events.size(), rounded.count());
  return {events.data(), size_t(std::max(count, 0))};
}

void Poller::interrupt() { eventfd_write(interruption_.get(), 1); }

void Poller::rearm() {
  eventfd_t count;
  eventfd_read(interruption_.get(), &count);
}

}  // namespace tx
