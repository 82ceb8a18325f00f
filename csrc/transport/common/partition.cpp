#include "transport/common/partition.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <algorithm>
#include <system_error>

namespace tx {
namespace {

constexpr int kLongestProbeInterval = 32767, kMostProbes = 127;  // the kernel's limits

// An idle connection is probed often enough that a few probes may be lost.
int seconds_until_probing(Duration timeout) {
  return std::min<int64_t>(timeout / 3 / 1s, kLongestProbeInterval);
}
int seconds_between_probes(Duration timeout) {
  return std::clamp<int64_t>(timeout / 10 / 1s, 1, kLongestProbeInterval);
}

// A kernel may accept an option that it does not implement, so this reads it back.
bool set_and_verify(const Fd& socket, int level, int name, int value) {
  set_option(socket, level, name, value);
  return get_option(socket, level, name) == value;
}

bool keep_alive(const Fd& socket, Duration timeout) {
  return set_and_verify(socket, IPPROTO_TCP, TCP_KEEPIDLE,
                        std::max(seconds_until_probing(timeout), 1)) &&
         set_and_verify(socket, IPPROTO_TCP, TCP_KEEPINTVL, seconds_between_probes(timeout)) &&
         set_and_verify(socket, IPPROTO_TCP, TCP_KEEPCNT, kMostProbes) &&
         set_and_verify(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
}

tcp_info info_of(const Fd& socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return info;
}

}  // namespace

Error partitioned() {
  return Error(ErrorCode::kPeerLost,
               "its host has not answered within partition_timeout, so it is down or cut off");
}

bool set_handshake_timeout(const Fd& socket, Duration timeout) {
  // Older Linux rounds the value to its ticks, so it may read back slightly different.
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, timeout / 1ms);
  return keep_alive(socket, timeout) && get_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT) > 0;
}

PartitionDetector::PartitionDetector(const Fd& socket, Options options)
    : socket_(socket), options_(std::move(options)) {
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, 0);
  if (keep_alive(socket, options_.timeout) && info_of(socket).tcpi_snd_mss > 0) return;
  checked_address_ = peer_address(socket);
  if (!checked_address_) return;  // the connection has ended already
  checked_address_->set_port(options_.closed_port);
  start_check();
}

bool PartitionDetector::expired_by_tcp_info() {
  const tcp_info info = info_of(socket_);
  // The kernel probes a zero window at growing intervals. So a long silence counts only if data or
  // a probe has been unanswered since the previous call.
  const bool unanswered = info.tcpi_unacked > 0 || info.tcpi_probes > 0;
  const auto silence = 1ms * std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv);
  return std::exchange(was_unanswered_, unanswered) && unanswered && silence >= options_.timeout;
}

bool PartitionDetector::expired_by_checks() {
  silence_ += 1s;
  if (pollfd ended{check_.get(), POLLOUT, 0}; check_ && ::poll(&ended, 1, 0) > 0) {
    finish_check(get_option(check_, SOL_SOCKET, SO_ERROR));
  }
  if (std::exchange(alive_, false) && checks_work_) {
    silence_ = 0s;
    check_ = {};
  }
  if (silence_ > options_.timeout) {
    if (checks_work_) return true;
    options_.on_ineffective(concat("its host does not answer checks on port ", options_.closed_port,
                                   ", which a firewall may be dropping"));
    silence_ = 0s;
  }
  // The kernel retransmits a SYN at growing intervals, so start a new check at a steady rate.
  const auto due_for = silence_.count() - seconds_until_probing(options_.timeout);
  if (due_for >= 0 && due_for % seconds_between_probes(options_.timeout) == 0) start_check();
  return false;
}

void PartitionDetector::start_check() {
  check_ = {};
  check_ = start_connecting(*checked_address_);
  if (!check_) finish_check(errno);
}

void PartitionDetector::finish_check(int code) {
  check_ = {};
  if (code == 0 || code == ECONNREFUSED || code == ECONNRESET) {
    checks_work_ = alive_ = true;
  } else if (code != ETIMEDOUT && code != EHOSTUNREACH && code != EHOSTDOWN &&
             code != ENETUNREACH && code != ENETDOWN) {
    // A failure on this side, such as a lack of descriptors, says nothing about the peer.
    silence_ = 0s;
    options_.on_ineffective(
        concat("a check cannot be sent (", std::generic_category().message(code), ")"));
  }
}

}  // namespace tx
