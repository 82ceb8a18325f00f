// The socket calls that come before a channel exists: listening, dialling and naming addresses.
//
// Every socket is non-blocking. Only resolve(), interface_of() and listen_tcp() can block, and only
// if they are given a host name. Thread-safe.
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

// Whether `host` is an IP address, and so needs no lookup.
bool is_numeric(const std::string& host);
bool is_loopback(std::string_view host);
// Throws kBadValue if the name is unknown.
std::vector<SocketAddress> resolve(const std::string& host, uint16_t port);

// The name of the network interface that has the address `host`; "" for a wildcard.
std::string interface_of(const std::string& host);

// A hash of the boot id and the network namespace, which is equal in two processes if they share a
// loopback interface.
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
bool send_short(const Fd& socket, std::string_view bytes, int attached = -1);
// Like recv(2), but keeps a descriptor that comes with the bytes.
ssize_t receive_short(const Fd& socket, char* bytes, size_t size, Fd& attached);

// The process at the other end of a Unix socket; 0 if its PID namespace is not visible from here.
pid_t peer_process(const Fd& socket);
// Returns nullopt if the connection has ended.
std::optional<SocketAddress> peer_address(const Fd& socket);
// Describes the process or the host at the other end, for messages.
std::string origin_of(const Fd& socket);

void set_option(const Fd& socket, int level, int name, int value);
// Returns -1 if the kernel does not report the option.
int get_option(const Fd& socket, int level, int name);

}  // namespace tx
