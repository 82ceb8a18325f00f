// Detects a network partition: a TCP peer whose host has stopped answering.
//
// The peer's kernel acknowledges data and answers keepalive probes, so a process that is only busy
// or stopped is never reported as lost. Used under the engine's lock.
#pragma once

#include "base/clock.h"
#include "transport/common/socket.h"

namespace tx {

// The kPeerLost error that reports a partition.
Error partitioned();

// Makes the connected socket fail with ETIMEDOUT after `timeout` of silence, until a
// PartitionDetector takes over. Returns false if the kernel ignores the socket options for that.
bool set_handshake_timeout(const Fd& socket, Duration timeout);

// Turns keepalive on and reads TCP_INFO. TCP_USER_TIMEOUT would be simpler, but it also ends a
// connection whose receive window stays at zero, as a stopped receiver's does.
//
// gVisor may ignore keepalive, or leave TCP_INFO empty. There the detector sends a silent peer
// "checks": attempts to connect to a port that the peer keeps closed, which the peer's kernel
// answers with a reset. The listening port would not do, since checks would fill a stopped
// process's backlog and then go unanswered.
class PartitionDetector {
 public:
  struct Options {
    Duration timeout;
    uint16_t closed_port;  // the peer's port for checks
    // Called, perhaps repeatedly, with the reason why a partition would go unnoticed.
    std::function<void(std::string_view why)> on_ineffective;
  };

  PartitionDetector(const Fd& socket, Options options);

  // Records that traffic on the connection has shown the peer's host to be reachable.
  void note_peer_alive() { alive_ = true; }
  // Whether the peer's host has been silent for the timeout. It must be called once a second.
  bool expired() { return checked_address_ ? expired_by_checks() : expired_by_tcp_info(); }

 private:
  bool expired_by_tcp_info();
  bool expired_by_checks();
  void start_check();
  void finish_check(int code);

  const Fd& socket_;
  const Options options_;
  bool was_unanswered_ = false;

  std::optional<SocketAddress> checked_address_;  // set only if checks are used
  Fd check_;
  // Each call of expired() adds a second, so time in which this process was stopped does not count.
  std::chrono::seconds silence_{0};
  bool alive_ = false;
  bool checks_work_ = false;  // a check has been answered, so no firewall drops them
};

}  // namespace tx
