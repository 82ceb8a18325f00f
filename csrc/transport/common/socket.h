// Listening, dialling and naming: the socket calls that come before a channel.
// Every socket is non-blocking. Only resolve() and listen_tcp(), given a host name, can block.
#pragma once

#include <sys/socket.h>
#include <sys/types.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/fd.h"

namespace tx {

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  bool local() const { return storage.ss_family == AF_UNIX; }
  uint16_t port() const;
  void set_port(uint16_t port);
};

// A Unix socket in the abstract namespace: it leaves no file, and only this network namespace
// can reach it.
SocketAddress local_address(std::string_view name);

bool is_numeric(const std::string& host);
bool is_loopback(std::string_view host);
// Throws kBadValue if the name is unknown.
std::vector<SocketAddress> resolve(const std::string& host, uint16_t port);

// The network interface that has this host's address; "" for a wildcard.
std::string interface_of(const std::string& host);

// Equal in two processes if they share a loopback interface.
uint32_t network_fingerprint();

struct TcpListener {
  Fd socket;
  std::string host;  // what peers should dial; for a wildcard, an address of this machine
  uint16_t port;
  // A second port, on which nothing can listen while `reservation` is open. See PartitionDetector.
  Fd reservation;
  uint16_t closed_port;
};
TcpListener listen_tcp(const std::string& host, uint16_t port);
Fd listen_on(const SocketAddress& address);

// Each of these returns an empty Fd, with errno set, if it fails.
Fd accept_from(const Fd& listener);
Fd start_connecting(const SocketAddress& address);

// Sends a few bytes whole, and a descriptor if one is given. False, with errno set, if it cannot.
bool send_short(const Fd& socket, std::string_view bytes, const Fd& attached = {});
// Like recv(2), but keeps a descriptor that comes with the bytes.
ssize_t receive_short(const Fd& socket, char* bytes, size_t size, Fd& attached);

// The process at the other end of a Unix socket; 0 if it is in a PID namespace that we cannot see.
pid_t peer_process(const Fd& socket);
// Nothing if the connection has ended.
std::optional<SocketAddress> peer_address(const Fd& socket);
// The process or the host at the other end, in words.
std::string origin_of(const Fd& socket);

void set_option(const Fd& socket, int level, int name, int value);
// -1 if the kernel does not tell.
int get_option(const Fd& socket, int level, int name);

}  // namespace tx
