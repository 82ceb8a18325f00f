#include "engine/connector.h"

#include "transport/shm/transport.h"
#include "transport/tcp/transport.h"

namespace tx {
namespace {

constexpr uint64_t kTcpListener = 1, kLocalListener = 2;
// A connection that is not authenticated yet holds a descriptor and about a kilobyte.
constexpr size_t kMaxHandshakes = 1024;
// A dialer that misses this deadline, because either process was stopped, dials again.
constexpr Duration kHandshakeTime = 5s;
constexpr unsigned kMostRedials = 3;
constexpr Duration kResolverPoll = 1ms, kAcceptRetry = 100ms;

SocketAddress local_address_of(const EndpointId& id) {
  return local_address("tensorxfer-" + id.text());
}

Error socket_failure(int code) {
  Error exhausted = os_error("open a connection", code);
  if (exhausted.code() == ErrorCode::kLimitExceeded) return exhausted;
  if (code == ETIMEDOUT) return partitioned();
  return Error(ErrorCode::kPeerLost,
               code == ECONNREFUSED ? "nothing listens there, so it has ended or not yet started"
                                    : std::generic_category().message(code));
}

void warn_of_no_effect(TransferTable& transfers, PeerHistory& history, std::string_view why) {
  transfers.note(&history, Event::kWarning, "partition_timeout has no effect for ", history.name,
                 ": this kernel does not report a silent connection, and ", why, ".");
}

}  // namespace

Connector::Connector(const Options& options, Poller& poller, const Publications& publications,
                     TransferTable& transfers, Listener& listener)
    : routes_(options.routes),
      backend_preferred_to_(options.backend_preferred_to),
      partition_timeout_(options.partition_timeout),
      poller_(poller),
      publications_(publications),
      transfers_(transfers),
      listener_(listener),
      tcp_listener_(listen_tcp(options.host, options.port)),
      last_token_(kLocalListener) {
  address_ = {tcp_listener_.host,
              tcp_listener_.port,
              {network_fingerprint(), random_secret()[0] | 1},
              options.secret.value_or(random_secret())};
  poller_.add(tcp_listener_.socket, kTcpListener);
  // It listens on both routes even if only one is allowed, so that a dialer can be told why not.
  local_listener_ = listen_on(local_address_of(address_.id));
  if (!local_listener_) throw os_error("listen on a Unix socket");
  poller_.add(local_listener_, kLocalListener);
}

bool Connector::is_undialable(const Peer& peer) const {
  return peer.address.id && peer.address.id.network != address_.id.network &&
         is_loopback(peer.dial_address.host);
}

void Connector::on_event(uint64_t token) {
  if (token == kTcpListener) return accept_all(tcp_listener_.socket, LinkRoute::kTcp);
  if (token == kLocalListener) return accept_all(local_listener_, LinkRoute::kShm);
  if (dials_.contains(token)) return continue_dial(token);
  if (accepted_.contains(token)) return continue_accepted(token);
}

void Connector::poll(Time now) {
  while (!accepted_.empty() && accepted_.begin()->second.deadline <= now) {
    refuse_oldest("it did not finish the handshake in time");
  }
  if (backlogged_ && now - last_accept_ >= kAcceptRetry) {
    backlogged_ = false;
    on_event(kLocalListener);
    on_event(kTcpListener);
  }
  for (auto next = dials_.begin(); next != dials_.end();) {
    const auto& [token, dial] = *next++;
    if (dial.overdue <= now) on_overdue(token);  // which removes no other dial
  }
  if (resolving_ == 0) return;
  for (Resolver::Query& answer : resolver_.take_answers()) {
    --resolving_;
    Dial dial = std::move(dials_.extract(answer.token).mapped());
    dial.addresses.assign(answer.addresses.begin(), answer.addresses.end());
    if (dial.addresses.empty()) note_failure(dial, Error(ErrorCode::kPeerLost, answer.failure));
    try_next(std::move(dial));
  }
}

Time Connector::next_timer(Time now) const {
  return resolving_ ? now + kResolverPoll : backlogged_ ? last_accept_ + kAcceptRetry : kNever;
}

// ---- Both sides ----

Handshake::Introduction Connector::introduce(Connection& connection) const {
  Probe probe;
  if (connection.route == LinkRoute::kShm) {
    connection.probe_word = std::make_unique<Secret>(random_secret());
    probe = Probe::of(*connection.probe_word);
  }
  return {address_, probe, prefers_backend_to(connection.route), tcp_listener_.closed_port};
}

// Returns true once the handshake is done. The acceptor's last message is then still to be sent.
bool Connector::run_handshake(Connection& connection) {
  Handshake& handshake = connection.handshake;
  while (!handshake.done()) {
    // These few bytes always fit a new socket, so EAGAIN means that it is still connecting.
    if (!handshake.output().empty()) {
      if (!send_short(connection.socket, handshake.output())) break;
      handshake.output().clear();
      connection.sent_at = Clock::now();
    }
    std::string bytes(handshake.bytes_needed(), '\0');
    ssize_t got = receive_short(connection.socket, bytes.data(), bytes.size(), connection.memory);
    if (got == 0) errno = ECONNRESET;
    if (got <= 0) break;
    connection.answered = true;
    connection.round_trip = Clock::now() - connection.sent_at;
    handshake.feed(std::string_view(bytes).substr(0, got));
  }
  if (handshake.done() || errno == EAGAIN) return handshake.done();
  connection.hung_up = errno == ECONNRESET || errno == EPIPE;
  if (connection.hung_up) throw Error(ErrorCode::kPeerLost, "it hung up during the handshake");
  throw socket_failure(errno);
}

Link::Opening Connector::open(uint64_t token, Connection& connection, PeerPtr peer, bool dialer) {
  const Handshake::Introduction& other = connection.handshake.peer();
  const bool prefers_backend = other.prefers_backend || prefers_backend_to(connection.route);
  const PeerHistoryPtr peer_history =
      peer ? peer->history : transfers_.event_log.history_of(other.address.redacted());
  Link::Opening opening{token,
                        prefers_backend,
                        connection.handshake.salt(),
                        std::move(peer),
                        connection.route,
                        nullptr,
                        0,
                        "",
                        "",
                        peer_history,
                        connection.round_trip};
  if (connection.route == LinkRoute::kShm) {
    opening.process = peer_process(connection.socket);
    opening.why_not_direct = probe_direct_copy(opening.process, other.probe);
    opening.channel = open_shm(std::move(connection.socket), connection.memory, dialer,
                               std::move(connection.probe_word));
  } else {
    opening.why_not_direct = "the route is tcp";
    opening.why_not_shm = other.address.id.network != address_.id.network
                              ? "the peer is on another host, or in another network namespace"
                              : "the peer's backend setting, or its order, rules it out";
    opening.channel = open_tcp_channel(connection, peer_history);
  }
  return opening;
}

// A data connection has no `history`, since its link gives the same warning.
std::unique_ptr<Channel> Connector::open_tcp_channel(Connection& connection,
                                                     PeerHistoryPtr history) {
  auto warn = [&transfers = transfers_, history](std::string_view why) {
    if (!history || std::exchange(history->warned_of_no_detection, true)) return;
    warn_of_no_effect(transfers, *history, why);
  };
  return open_tcp(std::move(connection.socket),
                  {partition_timeout_, connection.handshake.peer().closed_port, warn});
}

Connector::DataOpening Connector::open_data(uint64_t token, Connection& connection) {
  return {connection.handshake.hello().nonce[0], token, open_tcp_channel(connection, nullptr)};
}

DataAccess Connector::access_to(const Connection& connection,
                                std::optional<SocketAddress> address) {
  return {connection.handshake.salt()[0], connection.handshake.data_key(), address};
}

// ---- Dialling ----

void Connector::dial(PeerPtr peer, const Ticket* ticket) {
  Dial dial;
  dial.hello = {Purpose::kMessages, peer->address.id, 0, {}};
  dial.key = peer->address.secret;
  dial.routes.assign(routes_.begin(), routes_.end());
  if (ticket) {
    dial.hello.purpose = Purpose::kFetch;
    dial.hello.number = ticket->publication;
    dial.key = ticket->owner.secret;
  } else if (peer->role == Peer::Role::kAlias) {
    dial.hello.purpose = Purpose::kIdentify;
    dial.key = address_.secret;
    dial.routes = {LinkRoute::kTcp};
  }
  dial.peer = std::move(peer);
  try_next(std::move(dial));
}

void Connector::dial_data(PeerPtr peer, uint64_t link, const DataAccess& access) {
  Dial dial;
  dial.hello = {Purpose::kData, peer->address.id, access.link_number, {}};
  dial.key = access.key;
  dial.route = LinkRoute::kTcp;
  dial.addresses = {*access.address};
  dial.peer = std::move(peer);
  dial.link = link;
  try_next(std::move(dial));
}

void Connector::try_next(Dial dial) {
  const Address& target = dial.peer->dial_address;
  while (!dial.addresses.empty() || !dial.routes.empty()) {
    try {
      uint64_t token = ++last_token_;
      if (!dial.addresses.empty()) {
        dial.address = dial.addresses.front();
        dial.addresses.pop_front();
        dial.socket = start_connecting(dial.address);
        if (!dial.socket) throw socket_failure(errno);
        if (dial.route == LinkRoute::kTcp) {
          dial.limited_by_kernel = set_handshake_timeout(dial.socket, partition_timeout_);
          dial.overdue = Clock::now() + partition_timeout_;
        }
        dial.deadline = Clock::now() + kHandshakeTime;
        poller_.add(dial.socket, token);
        dial.hello.nonce = random_secret();
        dial.handshake = Handshake::dial(introduce(dial), dial.hello, dial.key);
        return void(dials_.emplace(token, std::move(dial)));
      }
      dial.route = dial.routes.front();
      dial.routes.pop_front();
      if (dial.route == LinkRoute::kShm) {
        dial.addresses = {local_address_of(target.id)};
      } else if (is_numeric(target.host)) {
        dial.addresses = {resolve(target.host, target.port).front()};
      } else {
        resolver_.ask({token, target.host, target.port});
        ++resolving_;
        return void(dials_.emplace(token, std::move(dial)));
      }
    } catch (const Error& error) {
      note_failure(dial, error);
    }
  }
  if (dial.link) return listener_.on_data_dialled(dial.link, std::nullopt);
  listener_.on_unreachable(dial.peer, *dial.failure, dial.answered);
}

void Connector::note_failure(Dial& dial, const Error& error) const {
  dial.socket = {};
  dial.overdue = kNever;
  Error noted = error;
  if (error.code() == ErrorCode::kPeerLost && dial.route == LinkRoute::kShm &&
      dial.peer->address.id.network != address_.id.network) {
    noted = Error(ErrorCode::kBackendUnavailable,
                  "shm: the peer is on another host, or in another network namespace");
  } else if (error.code() == ErrorCode::kPeerLost && is_undialable(*dial.peer)) {
    noted = Error(ErrorCode::kPeerLost,
                  "it listens only on another host's loopback; open it with "
                  "host= set to an address that this host can reach");
  }
  if (dial.route == LinkRoute::kShm) dial.why_not_shm = noted.what();
  // An unavailable route says the least about the peer, so any other failure is reported instead.
  if (!dial.failure || noted.code() != ErrorCode::kBackendUnavailable) dial.failure = noted;
  if (noted.code() == ErrorCode::kUnauthorized) {
    dial.routes.clear();
    dial.addresses.clear();
  }
}

void Connector::continue_dial(uint64_t token) {
  Dial& dial = dials_.at(token);
  std::optional<Link::Opening> opening;
  std::optional<DataOpening> data;
  try {
    if (!run_handshake(dial)) return;
    if (dial.link) {
      data = open_data(token, dial);
    } else if (dial.hello.purpose != Purpose::kIdentify) {
      opening = open(token, dial, dial.peer, true);
    }
  } catch (const Error& error) {
    const bool too_slow = std::exchange(dial.hung_up, false) && Clock::now() >= dial.deadline;
    if (too_slow && dial.redials++ < kMostRedials) dial.addresses.push_front(dial.address);
    note_failure(dial, error);
    return try_next(std::move(dials_.extract(token).mapped()));
  }
  auto finished = dials_.extract(token);
  if (data) return listener_.on_data_dialled(dial.link, std::move(data));
  if (!opening) return listener_.on_identified(dial.peer, dial.handshake.peer().address);
  if (!dial.why_not_shm.empty()) opening->why_not_shm = dial.why_not_shm;
  listener_.on_opened(std::move(*opening), access_to(dial, dial.address));
}

// gVisor does not apply TCP_USER_TIMEOUT to a socket that is still connecting.
void Connector::on_overdue(uint64_t token) {
  continue_dial(token);  // its event may not have been handled yet
  if (!dials_.contains(token)) return;
  Dial& dial = dials_.at(token);
  dial.overdue = kNever;
  if (!peer_address(dial.socket)) {
    note_failure(dial, partitioned());
    try_next(std::move(dials_.extract(token).mapped()));
  } else if (!dial.limited_by_kernel) {
    warn_of_no_effect(transfers_, *dial.peer->history,
                      "checks start only when the peer has answered the handshake");
  }
}

// ---- Accepting ----

void Connector::accept_all(const Fd& listener, LinkRoute route) {
  last_accept_ = Clock::now();
  for (size_t count = 0; count < kMaxHandshakes; ++count) {
    Accepted accepted;
    accepted.socket = accept_from(listener);
    if (!accepted.socket && errno == EAGAIN) return;
    if (!accepted.socket) {
      transfers_.note(nullptr, Event::kWarning, os_error("accept a connection").what());
      break;
    }
    accepted.route = route;
    accepted.origin = origin_of(accepted.socket);
    accepted.deadline = last_accept_ + kHandshakeTime;
    if (accepted_.size() == kMaxHandshakes) refuse_oldest("too many handshakes are under way");
    try {
      accepted.handshake = Handshake::accept(
          introduce(accepted), [this, route](const auto& hello) { return admit(hello, route); });
      poller_.add(accepted.socket, ++last_token_);
      accepted_.emplace(last_token_, std::move(accepted));
    } catch (const Error& error) {
      refuse(accepted, error);
    }
  }
  backlogged_ = true;
}

Secret Connector::admit(const Handshake::Hello& hello, LinkRoute route) const {
  if (hello.wanted && hello.wanted != address_.id) {
    throw Error(ErrorCode::kPeerLost, "it has ended, and another endpoint now has its port");
  }
  if (hello.purpose != Purpose::kIdentify && !allows(route)) {
    throw Error(ErrorCode::kBackendUnavailable, name_of(route),
                ": the peer's backend setting rules it out");
  }
  if (hello.purpose == Purpose::kData) {
    require(route == LinkRoute::kTcp, "a data connection that is not tcp");
    return listener_.admit_data(hello.number);
  }
  return hello.purpose == Purpose::kFetch ? publications_.key_of(hello.number) : address_.secret;
}

void Connector::continue_accepted(uint64_t token) {
  Accepted& accepted = accepted_.at(token);
  std::optional<Link::Opening> opening;
  std::optional<DataOpening> data;
  try {
    if (!run_handshake(accepted)) return;
    Purpose purpose = accepted.handshake.hello().purpose;
    bool ring = accepted.route == LinkRoute::kShm && purpose != Purpose::kIdentify;
    accepted.memory = ring ? create_shm_memory() : Fd();
    if (!send_short(accepted.socket, accepted.handshake.output(), accepted.memory.get())) {
      throw socket_failure(errno);
    }
    if (purpose == Purpose::kMessages) {
      opening = open(token, accepted, listener_.member(accepted.handshake.peer().address), false);
    } else if (purpose == Purpose::kFetch) {
      opening = open(token, accepted, nullptr, false);
    } else if (purpose == Purpose::kData) {
      data = open_data(token, accepted);
    }
  } catch (const Error& error) {
    refuse(accepted, error);
  }
  const auto finished = accepted_.extract(token);
  if (opening) listener_.on_opened(std::move(*opening), access_to(accepted, std::nullopt));
  if (data) listener_.on_data_accepted(accepted.handshake.hello().number, std::move(*data));
}

void Connector::refuse(const Accepted& accepted, const Error& error) {
  if (error.code() != ErrorCode::kTimeout) send_short(accepted.socket, Handshake::refusal(error));
  ++transfers_.counters.refused;
  // A dialer tries each route in turn, so refusing one that is ruled out is not worth a warning.
  if (error.code() == ErrorCode::kBackendUnavailable) return;
  transfers_.note(nullptr, Event::kWarning,
                  error_about("Refused a connection from", accepted.origin, error).what());
}

void Connector::refuse_oldest(const char* why) {
  refuse(accepted_.extract(accepted_.begin()).mapped(), Error(ErrorCode::kTimeout, why));
}

}  // namespace tx
