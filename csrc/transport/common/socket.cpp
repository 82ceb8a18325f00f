#include "transport/common/socket.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cstring>
#include <fstream>
#include <memory>

#include "base/preflight.h"
#include "base/secret.h"

namespace tx {
namespace {

// Bytes that wait in the kernel beyond those in flight would only delay the next control frame.
constexpr int kUnsentLimit = 512 << 10;

// Accepted sockets inherit these options from their listener.
Fd open_socket(const SocketAddress& address) {
  int family = address.storage.ss_family;
  Fd socket([&] { return ::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (!socket || address.local()) return socket;
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, kUnsentLimit);
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (family == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  return socket;
}

int look_up(const std::string& host, uint16_t port, int flags, std::vector<SocketAddress>& found) {
  addrinfo hints{}, *first = nullptr;
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = flags | AI_NUMERICSERV;
  int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &first);
  std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  for (const addrinfo* entry = first; entry; entry = entry->ai_next) {
    SocketAddress& address = found.emplace_back();
    std::memcpy(&address.storage, entry->ai_addr, address.size = entry->ai_addrlen);
  }
  return status;
}

std::string numeric_host(const sockaddr* address) {
  char host[NI_MAXHOST] = "";
  getnameinfo(address, sizeof(sockaddr_in6), host, sizeof host, nullptr, 0, NI_NUMERICHOST);
  return host;
}

// The first address, by interface order, that another host could dial. IPv4 is preferred.
std::string reachable_host(bool ipv6_too) {
  ifaddrs* first = nullptr;
  getifaddrs(&first);
  std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  for (int family : {AF_INET, ipv6_too ? AF_INET6 : AF_INET}) {
    for (const ifaddrs* entry = first; entry; entry = entry->ifa_next) {
      bool usable = (entry->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING;
      if (!usable || !entry->ifa_addr || entry->ifa_addr->sa_family != family) continue;
      std::string host = numeric_host(entry->ifa_addr);
      if (host.find('%') == std::string::npos) return host;  // not link-local
    }
  }
  return "127.0.0.1";
}

// Binds a free port on every interface. Without SO_REUSEADDR, no other socket can share it.
std::pair<Fd, uint16_t> reserve_port(const SocketAddress& like) {
  SocketAddress any{.size = like.size};
  any.storage.ss_family = like.storage.ss_family;
  Fd socket = open_socket(any);
  if (socket) set_option(socket, SOL_SOCKET, SO_REUSEADDR, 0);
  if (!socket || bind(socket.get(), any.get(), any.size) ||
      getsockname(socket.get(), any.get(), &any.size)) {
    throw os_error("reserve a port");
  }
  return {std::move(socket), any.port()};
}

}  // namespace

// The port is at the same offset in both families.
uint16_t SocketAddress::port() const {
  return ntohs(reinterpret_cast<const sockaddr_in*>(&storage)->sin_port);
}

void SocketAddress::set_port(uint16_t port) {
  reinterpret_cast<sockaddr_in*>(&storage)->sin_port = htons(port);
}

int get_option(const Fd& socket, int level, int name) {
  int value = -1;
  socklen_t size = sizeof value;
  getsockopt(socket.get(), level, name, &value, &size);
  return value;
}

void set_option(const Fd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

SocketAddress local_address(std::string_view name) {
  SocketAddress address;
  auto* local = reinterpret_cast<sockaddr_un*>(&address.storage);
  local->sun_family = AF_UNIX;
  size_t length = name.copy(local->sun_path + 1, sizeof local->sun_path - 1);
  address.size = offsetof(sockaddr_un, sun_path) + 1 + length;
  return address;
}

bool is_numeric(const std::string& host) {
  std::vector<SocketAddress> ignored;
  return look_up(host, 0, AI_NUMERICHOST, ignored) == 0;
}

bool is_loopback(std::string_view host) {
  return host == "localhost" || host == "::1" || host.starts_with("127.");
}

std::vector<SocketAddress> resolve(const std::string& host, uint16_t port) {
  std::vector<SocketAddress> found;
  if (int status = look_up(host, port, 0, found)) {
    require_descriptors("look up a host name", 1);  // without one, every lookup fails as unknown
    throw Error(ErrorCode::kBadValue, "the host name \"", host, "\" does not resolve (",
                gai_strerror(status), ")");
  }
  return found;
}

std::string interface_of(const std::string& host) {
  const std::string wanted = numeric_host(resolve(host, 0).front().get());
  if (is_loopback(wanted)) return "lo";
  ifaddrs* first = nullptr;
  if (getifaddrs(&first)) throw os_error("list the network interfaces");
  std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry; entry = entry->ifa_next) {
    const int family = entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if ((family == AF_INET || family == AF_INET6) && numeric_host(entry->ifa_addr) == wanted) {
      return entry->ifa_name;
    }
  }
  return "";
}

uint32_t network_fingerprint() {
  std::string identity;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> identity;
  struct stat status{};
  stat("/proc/thread-self/ns/net", &status);
  return derive(Secret{}, concat(identity, "/", status.st_ino))[0];
}

Fd listen_on(const SocketAddress& address) {
  Fd socket = open_socket(address);
  if (!socket || bind(socket.get(), address.get(), address.size) || listen(socket.get(), 4096)) {
    return {};
  }
  return socket;
}

TcpListener listen_tcp(const std::string& host, uint16_t port) {
  for (const SocketAddress& address : resolve(host, port)) {
    Fd socket = listen_on(address);
    if (!socket && (errno == EADDRNOTAVAIL || errno == EAFNOSUPPORT)) continue;
    SocketAddress bound;
    if (!socket || getsockname(socket.get(), bound.get(), &bound.size)) break;
    std::string numeric = numeric_host(bound.get());
    bool wildcard = numeric == "0.0.0.0" || numeric == "::";
    auto [reservation, closed_port] = reserve_port(bound);
    return {std::move(socket), wildcard ? reachable_host(numeric == "::") : host, bound.port(),
            std::move(reservation), closed_port};
  }
  int code = errno;
  throw os_error(concat("listen on ", host, ", port ", port), code);
}

Fd accept_from(const Fd& listener) {
  return Fd(
      [&] { return accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
}

Fd start_connecting(const SocketAddress& address) {
  Fd socket = open_socket(address);
  if (socket && connect(socket.get(), address.get(), address.size) && errno != EINPROGRESS)
    return {};
  // If nothing listens on a port of this host, the kernel may pick that port for the socket itself.
  // TCP then connects the socket to itself, and the port is taken from whoever is about to listen.
  SocketAddress own;
  if (socket && !address.local() && !getsockname(socket.get(), own.get(), &own.size) &&
      own.port() == address.port() && numeric_host(own.get()) == numeric_host(address.get())) {
    const linger reset{1, 0};
    setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    socket = {};
    errno = ECONNREFUSED;
  }
  return socket;
}

namespace {

// A msghdr with one iovec and space for one descriptor.
struct FdMessage {
  FdMessage(const char* bytes, size_t size) : piece{const_cast<char*>(bytes), size} {
    message.msg_iov = &piece;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = CMSG_LEN(sizeof(int));
  }

  iovec piece;
  msghdr message{};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
};

}  // namespace

bool send_short(const Fd& socket, std::string_view bytes, int attached) {
  FdMessage fd_message(bytes.data(), bytes.size());
  if (int fd = attached; fd >= 0) {
    cmsghdr* header = CMSG_FIRSTHDR(&fd_message.message);
    header->cmsg_len = CMSG_LEN(sizeof fd);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &fd, sizeof fd);
  } else {
    fd_message.message.msg_controllen = 0;
  }
  return sendmsg(socket.get(), &fd_message.message, MSG_NOSIGNAL) == ssize_t(bytes.size());
}

ssize_t receive_short(const Fd& socket, char* bytes, size_t size, Fd& attached) {
  FdMessage fd_message(bytes, size);
  ssize_t result = 0;
  Fd received([&] {
    int fd = -1;
    result = recvmsg(socket.get(), &fd_message.message, MSG_CMSG_CLOEXEC);
    cmsghdr* header = result > 0 ? CMSG_FIRSTHDR(&fd_message.message) : nullptr;
    if (header && header->cmsg_type == SCM_RIGHTS) std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
    return fd;
  });
  if (received) {
    attached = std::move(received);
  } else if (result > 0 && (fd_message.message.msg_flags & MSG_CTRUNC)) {
    throw os_error("accept shared memory", EMFILE);
  }
  return result;
}

pid_t peer_process(const Fd& socket) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &size);
  return credentials.pid;
}

std::optional<SocketAddress> peer_address(const Fd& socket) {
  SocketAddress address;
  if (getpeername(socket.get(), address.get(), &address.size)) return std::nullopt;
  return address;
}

std::string origin_of(const Fd& socket) {
  const std::optional<SocketAddress> address = peer_address(socket);
  if (!address) return "a host that has hung up";
  return address->local() ? concat("process ", peer_process(socket)) : numeric_host(address->get());
}

}  // namespace tx
