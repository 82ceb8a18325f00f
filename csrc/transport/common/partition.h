// Notices that a TCP peer's host has fallen silent. Its kernel acknowledges data and answers
// probes, so a process that is only busy or stopped is never taken for lost.
// Used under the engine's lock.
#pragma once

#include "base/clock.h"
#include "transport/common/socket.h"

namespace tx {

Error partitioned();

// Until a PartitionDetector takes over, the connected socket fails with ETIMEDOUT after this much
// silence. False if the kernel ignores the options for that.
bool limit_handshake(const Fd& socket, Duration timeout);

// TCP_USER_TIMEOUT would be simpler, but it also ends a connection whose window stays shut, as a
// stopped receiver's does. So this turns keepalive on, and reads TCP_INFO.
//
// gVisor may ignore the first, or leave the second empty. There a silent peer gets checks: attempts
// to connect to its closed port, which its kernel answers with a reset. Its listening port would
// not do, since checks would fill a stopped process's backlog and then go unanswered.
class PartitionDetector {
 public:
  struct Options {
    Duration timeout;
    uint16_t closed_port;  // the peer's
    // Hears, perhaps repeatedly, why a partition would go unnoticed.
    std::function<void(std::string_view why)> on_ineffective;
  };

  PartitionDetector(const Fd& socket, Options options);

  // The connection has shown that the peer's host is there.
  void note_life() { alive_ = true; }
  // To be asked once a second.
  bool expired() { return checked_address_ ? expired_by_checks() : expired_by_tcp_info(); }

 private:
  bool expired_by_tcp_info();
  bool expired_by_checks();
  void start_check();
  void finish_check(int code);

  const Fd& socket_;
  const Options options_;
  bool was_unanswered_ = false;

  std::optional<SocketAddress> checked_address_;
  Fd check_;
  // It grows by a second with each call, so time in which this process was stopped does not count.
  std::chrono::seconds silence_{0};
  bool alive_ = false;
  bool checks_work_ = false;  // one has been answered, so no firewall drops them
};

}  // namespace tx
