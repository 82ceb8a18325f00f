// Makes links: it listens, dials each allowed route (shm, tcp) in turn, and runs the handshakes.
// Used under the engine's lock.
#pragma once

#include <deque>
#include <map>

#include "base/poller.h"
#include "protocol/handshake.h"
#include "protocol/link.h"
#include "transport/common/resolver.h"

namespace tx {

// An endpoint's settings.
struct Options {
  std::vector<LinkRoute> routes;  // in order of preference
  std::string host;
  uint16_t port = 0;
  std::optional<Secret> secret;  // from a token
  uint64_t recv_budget = 0;
  std::vector<LinkRoute> backend_preferred_to = {};  // the links that rank below a backend
  Duration partition_timeout = 30s;
  Profile profile = {};
};

// What it takes to open the data connections of a tcp link.
struct DataAccess {
  uint64_t link_number;  // both sides know the link by this
  Secret key;
  std::optional<SocketAddress> address;  // set at the side that dialled the link
};

class Connector {
 public:
  // A data connection whose handshake has ended.
  struct DataOpening {
    uint64_t number, token;
    std::unique_ptr<Channel> channel;
  };

  class Listener {
   public:
    // Returns the peer with this address, for a connection that was accepted.
    virtual PeerPtr member(const Address& address) = 0;
    virtual void on_opened(Link::Opening opening, DataAccess access) = 0;
    // Returns the key for a data connection to an accepted link, or throws to refuse it.
    virtual Secret admit_data(uint64_t link_number) = 0;
    virtual void on_data_accepted(uint64_t link_number, DataOpening opening) = 0;
    // `opening` is empty if the dial has failed.
    virtual void on_data_dialled(uint64_t link, std::optional<DataOpening> opening) = 0;
    virtual void on_identified(const PeerPtr& alias, const Address& address) = 0;
    // `answered` says that some program listens there, and has sent bytes.
    virtual void on_unreachable(const PeerPtr& peer, const Error& error, bool answered) = 0;

   protected:
    ~Listener() = default;
  };

  Connector(const Options& options, Poller& poller, const Publications& publications,
            TransferTable& transfers, Listener& listener);

  const Address& address() const { return address_; }
  // Whether the peer listens only on another network namespace's loopback, and so cannot be
  // dialled.
  bool is_undialable(const Peer& peer) const;

  // Reports the outcome to the Listener, possibly before it returns. `ticket` is set for an owner,
  // whose handshake proves the ticket's key.
  void dial(PeerPtr peer, const Ticket* ticket);
  // Dials one data connection for the link with this id.
  void dial_data(PeerPtr peer, uint64_t link, const DataAccess& access);
  void on_event(uint64_t token);
  void poll(Time now);
  Time next_timer(Time now) const;
  bool busy() const { return !dials_.empty() || !accepted_.empty(); }

 private:
  struct Connection {
    Fd socket;
    LinkRoute route{};
    Handshake handshake;
    Fd memory;  // the rings of an shm link
    std::unique_ptr<const Secret> probe_word;
    Time deadline;  // the acceptor gives up on the handshake then
    bool hung_up = false, answered = false;
    Time sent_at;  // when this side last sent a message
    Duration round_trip{};
  };

  struct Dial : Connection {
    PeerPtr peer;
    uint64_t link = 0;  // for a data connection
    Handshake::Hello hello;
    Secret key;
    std::deque<LinkRoute> routes;         // not tried yet
    std::deque<SocketAddress> addresses;  // those of the current route that are not tried yet
    SocketAddress address;
    std::optional<Error> failure;
    std::string why_not_shm;
    unsigned redials = 0;
    Time overdue = kNever;  // when partition_timeout has passed on a TCP socket
    bool limited_by_kernel =
        false;  // the kernel enforces partition_timeout once the socket is connected
  };

  struct Accepted : Connection {
    std::string origin;
  };

  Handshake::Introduction introduce(Connection& connection) const;
  bool prefers_backend_to(LinkRoute route) const {
    return std::ranges::count(backend_preferred_to_, route) > 0;
  }
  bool allows(LinkRoute route) const { return std::ranges::count(routes_, route) > 0; }
  static bool run_handshake(Connection& connection);
  Link::Opening open(uint64_t token, Connection& connection, PeerPtr peer, bool dialer);
  std::unique_ptr<Channel> open_tcp_channel(Connection& connection, PeerHistoryPtr history);
  DataOpening open_data(uint64_t token, Connection& connection);
  static DataAccess access_to(const Connection& connection, std::optional<SocketAddress> address);

  void try_next(Dial dial);
  void note_failure(Dial& dial, const Error& error) const;
  void continue_dial(uint64_t token);
  void on_overdue(uint64_t token);

  void accept_all(const Fd& listener, LinkRoute route);
  Secret admit(const Handshake::Hello& hello, LinkRoute route) const;
  void continue_accepted(uint64_t token);
  void refuse(const Accepted& accepted, const Error& error);
  void refuse_oldest(const char* why);

  const std::vector<LinkRoute> routes_, backend_preferred_to_;
  const Duration partition_timeout_;
  Poller& poller_;
  const Publications& publications_;
  TransferTable& transfers_;
  Listener& listener_;

  Address address_;
  TcpListener tcp_listener_;
  Fd local_listener_;
  bool backlogged_ = false;  // accept() stopped early, and no event will come for the rest
  Time last_accept_;

  uint64_t last_token_;
  std::map<uint64_t, Dial> dials_;
  std::map<uint64_t, Accepted> accepted_;  // oldest first
  Resolver resolver_;
  size_t resolving_ = 0;
};

}  // namespace tx
