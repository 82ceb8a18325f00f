#include "engine/connection_manager.h"

namespace tx {
namespace {

constexpr size_t kRememberedPeers = 4096;
// With no more than this many links, polling them all is quicker than using epoll.
constexpr size_t kLinksAlwaysPolled = 4;
constexpr Duration kIdleAfter = 5ms;
constexpr Duration kShortestRedialPause = 5ms;
// For this long, a receive from a list relies on a dial that has found nothing at a "host:port".
constexpr Duration kAliasLossLifetime = 100ms;

std::string describe(const Link& link) {
  const ReceiveState& receive_state = link.receive_state;
  if (receive_state.route == LinkRoute::kTcp) return concat("tcp (", link.why_not_shm, ")");
  return concat("shm (process ", receive_state.process,
                receive_state.why_not_direct.empty() ? "" : "; no direct copy: ",
                receive_state.why_not_direct, ")");
}

bool same_host(std::string_view a, std::string_view b) {
  return a == b || (is_loopback(a) && is_loopback(b) && (a == "localhost" || b == "localhost"));
}

}  // namespace

ConnectionManager::ConnectionManager(const Options& options, Poller& poller, Receiver& receiver,
                                     Writes& writes, Transports& transports,
                                     const Publications& publications)
    : receiver_(receiver),
      writes_(writes),
      transports_(transports),
      transfers_(transports.transfers),
      publications_(publications),
      connector_(options, poller, publications, transfers_, *this) {}

// ---- Peers ----

PeerPtr ConnectionManager::peer(std::string_view text) {
  if (auto found = peers_.find(text); found != peers_.end()) {
    if (PeerPtr known = found->second.lock()) return known;
  }
  Address address = Address::parse(text);
  return find_or_add(address.id ? Peer::Role::kMember : Peer::Role::kAlias, address);
}

PeerPtr ConnectionManager::publisher(const Ticket& ticket) {
  Address address = ticket.owner;
  address.secret = {};
  return find_or_add(Peer::Role::kPublisher, address);
}

PeerPtr ConnectionManager::known_publisher(std::string_view name) const {
  for (const auto& [text, entry] : peers_) {
    const PeerPtr peer = entry.lock();
    if (peer && peer->role == Peer::Role::kPublisher && peer->history->name == name) return peer;
  }
  return nullptr;
}

PeerPtr ConnectionManager::find_or_add(Peer::Role role, const Address& address) {
  // No address starts with a NUL, so no text that a caller passes finds an owner by accident.
  auto& entry = peers_[role == Peer::Role::kPublisher ? '\0' + address.text() : address.text()];
  PeerPtr peer = entry.lock();
  if (peer) return peer;
  peer = std::make_shared<Peer>(role, address);
  peer->history = transfers_.event_log.history_of(address.redacted());
  entry = peer;
  return peer;
}

// Returns the member that an alias stands for, or null if the alias has to be dialled. A member
// that has no link may have been replaced by another endpoint at the same port.
PeerPtr ConnectionManager::resolve_alias(const PeerPtr& alias, const Transfer& transfer) {
  auto serves = [&](const PeerPtr& member) {
    return !member->links.empty() || member->dialing ||
           (transfer.kind == TransferKind::kReceive &&
            receiver_.has_message(transfer.tag, *member));
  };
  if (alias->dialing) return nullptr;
  if (alias->member && serves(alias->member)) return alias->member;
  for (const auto& [text, entry] : peers_) {
    PeerPtr known = entry.lock();
    if (known && known->role == Peer::Role::kMember && known->address.port == alias->address.port &&
        same_host(known->address.host, alias->address.host) && !connector_.is_undialable(*known) &&
        same_secret(known->address.secret, address().secret) && serves(known)) {
      remembered_.push_back(alias);
      return alias->member = known;
    }
  }
  return nullptr;
}

// ---- Transfers ----

void ConnectionManager::start(const TransferPtr& transfer) {
  if (!transfer->members.empty()) return start_list_receive(transfer);
  if (transfer->peer && transfer->peer->role == Peer::Role::kAlias) {
    if (PeerPtr member = resolve_alias(transfer->peer, *transfer)) transfer->peer = member;
  }
  PeerPtr peer = transfer->peer;
  if (transfer->kind == TransferKind::kReceive && (!peer || peer->role == Peer::Role::kMember)) {
    if (peer) watch_source(peer, transfer->tag);
    return receiver_.receive(transfer);
  }
  if (peer->links.empty()) {
    if (peer->role == Peer::Role::kPublisher && !transfer->ticket.owner.id) {
      transfer->ticket = peer->ticket;
    }
    peer->waiting.emplace(transfer->id, transfer);
    return dial(peer);
  }
  Link* link = transfer->link = peer->links.front();
  activate(*link);  // an answer may follow
  if (transfer->is_outgoing()) {
    if (link->sender.epoch == 0) link->sender.epoch = ++last_epoch_;
    link->sender.send(transfer);
  }
  if (transfer->kind == TransferKind::kFetch) receiver_.fetch(transfer, link->receive_state);
  if (transfer->kind == TransferKind::kConnect) {
    transfers_.succeed(*transfer, {link->receive_state.route});
  }
  if (transfer->kind == TransferKind::kProbe) {
    transfer->report = {link->why_not_shm, link->receive_state.why_not_direct};
    const bool has_choice = link->prefers_backend || !transports_.platform.gpus().in_use().empty();
    has_choice ? explain_routes(link->importer(), transfer)
               : transfers_.succeed(*transfer, {link->receive_state.route});
  }
}

// The receive waits for no dial, so that one slow member does not delay the messages of the others.
void ConnectionManager::start_list_receive(const TransferPtr& receive) {
  for (PeerPtr& member : receive->members) {
    if (member->role == Peer::Role::kAlias) {
      if (PeerPtr known = resolve_alias(member, *receive)) member = known;
    }
    member->listed = true;
    const bool may_have_started = member->role == Peer::Role::kAlias &&
                                  receive->started_at - member->lost_at > kAliasLossLifetime;
    if (!member->lost || member->loss_turn == 0 || may_have_started) {
      watch_source(member, receive->tag);
    }
  }
  receiver_.receive(receive);
}

// A receive needs no link of its own, but without one it would not learn that its source has died.
void ConnectionManager::watch_source(const PeerPtr& source, std::string_view tag) {
  if (source->links.empty() && !connector_.is_undialable(*source) &&
      !receiver_.has_message(tag, *source)) {
    dial(source);
  }
}

void ConnectionManager::cancel(const TransferPtr& transfer) {
  Link* link = transfer->link;
  if (transfer->is_outgoing() && link) return link->sender.cancel(*transfer);
  if (transfer->kind == TransferKind::kProbe && link)
    return transfers_.fail(*transfer, *transfer->cancellation);
  if (transfer->peer && transfer->peer->waiting.erase(transfer->id)) {
    return transfers_.fail(*transfer, *transfer->cancellation);
  }
  receiver_.cancel(transfer, link && !transfer->match ? &link->receive_state : nullptr);
}

void ConnectionManager::withdraw(uint64_t publication) {
  for (const auto& [id, link] : links_) {
    if (!link->receive_state.peer) link->sender.withdraw(publication);
  }
  writes_.cancel(publication);
}

void ConnectionManager::resume_fetches(uint64_t publication) {
  for (const auto& [id, link] : links_) link->sender.resume(publication);
}

// ---- Dialling ----

void ConnectionManager::dial(const PeerPtr& peer) {
  if (std::exchange(peer->dialing, true)) return;
  peer->lost.reset();
  peer->loss_turn = 0;
  if (peer->role != Peer::Role::kPublisher) return connector_.dial(peer, nullptr);
  const Ticket& ticket = peer->ticket = peer->waiting.begin()->second->ticket;
  peer->dial_address.secret = ticket.owner.secret;
  connector_.dial(peer, &ticket);
}

void ConnectionManager::on_opened(Link::Opening opening, DataAccess access) {
  const bool dialled = access.address.has_value();
  auto& link = links_[opening.id];
  link = std::make_unique<Link>(std::move(opening), receiver_, writes_, transports_, publications_);
  if (link->data) data_dialer_.add(*link, std::move(access));
  activate(*link);
  const PeerPtr& peer = link->receive_state.peer;
  PeerHistory& history = *link->history;
  ++history.links;
  history.route = link->receive_state.route;
  transfers_.note(&history, Event::kInfo, "Connected to ", history.name, " over ", describe(*link),
                  ".");
  if (!peer) return;
  if (peer->role == Peer::Role::kMember) receiver_.open(link->receive_state);
  if (dialled) peer->dialing = false;
  peer->links.push_back(link.get());
  peer->lost.reset();
  peer->loss_turn = 0;
  start_waiting(*peer);
}

void ConnectionManager::on_identified(const PeerPtr& alias, const Address& address) {
  PeerPtr known = alias->member = member(address);
  known->dial_address.host = alias->address.host;
  known->dial_address.port = alias->address.port;
  alias->dialing = false;
  remembered_.push_back(alias);
  for (const auto& [id, transfer] : alias->waiting) transfer->peer = known;
  start_waiting(*alias);
  if (!alias->listed) return;
  known->listed = true;
  if (known->links.empty()) dial(known);
  receiver_.on_identified(*alias);
}

void ConnectionManager::on_unreachable(const PeerPtr& peer, const Error& cause, bool answered) {
  peer->dialing = false;
  if (!peer->links.empty()) return;  // the peer has dialled this endpoint meanwhile
  const Error error = error_about("Cannot reach", peer->history->name, cause);
  // One bad ticket must not fail the good ones that wait for the same owner.
  const bool bad_ticket =
      peer->role == Peer::Role::kPublisher && cause.code() == ErrorCode::kUnauthorized;
  // An address is made by an endpoint that listens, so only an alias can start to listen later.
  const bool may_start_later =
      peer->role == Peer::Role::kAlias && cause.code() == ErrorCode::kPeerLost && !answered;
  auto stays = [&](const Transfer& transfer) {
    return bad_ticket ? transfer.ticket.owner.secret != peer->dial_address.secret
                      : may_start_later && transfer.kind == TransferKind::kConnect;
  };
  const bool is_expected =
      may_start_later && !peer->waiting.empty() &&
      std::ranges::all_of(peer->waiting, [&](const auto& entry) { return stays(*entry.second); });
  transfers_.note(peer->history.get(), is_expected ? Event::kInfo : Event::kWarning, error.what());
  std::erase_if(peer->waiting, [&](const auto& entry) {
    Transfer& transfer = *entry.second;
    if (stays(transfer)) {
      transfer.why_unreachable = cause.what();
      return false;
    }
    transfers_.fail(transfer, error);
    return true;
  });
  // A receive from a list may never wait long enough for a dial, if other members keep sending.
  if (peer->listed) {
    receiver_.keep_loss(*peer);
    peer->lost_at = Clock::now();
    remembered_.push_back(peer);
  }
  lose(peer, error);
  if (!may_start_later || peer->waiting.empty()) return start_waiting(*peer);
  const Time now = Clock::now(), since = peer->waiting.begin()->second->started_at;
  redials_[peer] = now + kShortestRedialPause + backoff_after(now - since);
}

void ConnectionManager::redial_if_due(Time now) {
  for (auto next = redials_.begin(); next != redials_.end();) {
    const auto [alias, due] = *next++;
    if (due > now) continue;
    redials_.erase(alias);
    start_waiting(*alias);
  }
}

void ConnectionManager::start_waiting(Peer& peer) {
  for (const auto& [id, transfer] : std::exchange(peer.waiting, {})) start(transfer);
}

void ConnectionManager::lose(const PeerPtr& peer, const Error& error) {
  peer->lost = error;
  receiver_.on_lost(peer);
  if (connector_.is_undialable(*peer)) remembered_.push_back(peer);
}

// ---- Links ----

template <class Step>
bool ConnectionManager::each_link(Step step) {
  bool worked = false;
  for (auto next = active_.begin(); next != active_.end();) {
    Link& link = *(next++)->second;
    std::optional<Error> cause;
    try {
      if (step(link)) worked = link.used = true;
      continue;
    } catch (const Error& error) {
      cause = error;
    } catch (const std::bad_alloc&) {
      cause = os_error("hold its messages", ENOMEM);
    }
    if (cause->code() == ErrorCode::kLimitExceeded) link.send_bye(cause->what());
    lose(link, *cause);
    worked = true;
  }
  return worked;
}

Link* ConnectionManager::find(uint64_t link) const {
  auto found = links_.find(link);
  return found == links_.end() ? nullptr : found->second.get();
}

void ConnectionManager::lose(Link& link, const Error& cause) {
  const Error error = error_about("Lost", link.history->name, cause);
  const Event::Level level = link.received_bye ? Event::kInfo : Event::kWarning;
  if (!leaving_) transfers_.note(link.history.get(), level, error.what());
  drop(link, error);
}

void ConnectionManager::drop(Link& link, const Error& error) {
  auto owner = links_.extract(link.id);
  --link.history->links;
  data_dialer_.remove(link);
  link.framer.on_output = nullptr;
  if (active_.erase(link.id)) tcp_links_ -= link.receive_state.route == LinkRoute::kTcp;
  PeerPtr peer = link.receive_state.peer;
  if (peer) std::erase(peer->links, &link);
  link.close(error);
  if (peer && peer->links.empty() && !peer->dialing) lose(peer, error);
}

void ConnectionManager::on_event(const epoll_event& event) {
  const uint64_t token = event.data.u64;
  const bool hung_up = event.events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR);
  if (!find(token)) connector_.on_event(token);
  // The event that ends a handshake may also bring the new connection's first frames, or its end.
  Link* link = find(token);
  if (link) link->framer.channel().notify(hung_up);
  if (link || (link = data_dialer_.notify(token, hung_up))) activate(*link);
}

void ConnectionManager::activate(Link& link) {
  link.used = true;
  if (!active_.try_emplace(link.id, &link).second) return;
  link.framer.on_output = nullptr;
  tcp_links_ += link.receive_state.route == LinkRoute::kTcp;
}

void ConnectionManager::deactivate_idle_links(Time now) {
  if (links_.size() <= kLinksAlwaysPolled || now < next_idle_check_) return;
  next_idle_check_ = now + kIdleAfter;
  std::erase_if(active_, [&](const auto& entry) {
    Link& link = *entry.second;
    if (std::exchange(link.used, false) || link.has_output() || !link.prepare_to_sleep()) {
      return false;
    }
    link.framer.on_output = [this, &link] { activate(link); };
    tcp_links_ -= link.receive_state.route == LinkRoute::kTcp;
    return true;
  });
}

bool ConnectionManager::poll(Time now) {
  connector_.poll(now);
  redial_if_due(now);
  deactivate_idle_links(now);
  return each_link([&](Link& link) {
    if (link.receive_state.route == LinkRoute::kTcp && tcp_links_ <= kSocketsPolledDirectly) {
      link.framer.channel().notify(false);
    }
    return link.read();
  });
}

bool ConnectionManager::write() {
  return each_link([](Link& link) { return link.write(); });
}

bool ConnectionManager::prepare_to_sleep() {
  return std::ranges::all_of(active_,
                             [](const auto& entry) { return entry.second->prepare_to_sleep(); });
}

Time ConnectionManager::next_timer(Time now) const {
  Time next = connector_.next_timer(now);
  for (const auto& [alias, due] : redials_) next = std::min(next, due);
  return next;
}

bool ConnectionManager::is_streaming() const {
  return std::ranges::any_of(active_, [](const auto& entry) {
    return entry.second->has_output() || entry.second->expects_pushes();
  });
}

void ConnectionManager::trim() {
  while (remembered_.size() > kRememberedPeers) remembered_.pop_front();
  std::erase_if(peers_, [](const auto& entry) { return entry.second.expired(); });
  for (const auto& [id, link] : links_) {
    link->trim();
    if (link->framer.on_output && !link->prepare_to_sleep()) activate(*link);
  }
  data_dialer_.trim();
  transfers_.event_log.trim();
}

// ---- Closing ----

void ConnectionManager::stop_receiving(const Error& error) {
  for (auto next = links_.begin(); next != links_.end();) {
    Link& link = *(next++)->second;
    if (!link.receive_state.peer || link.receive_state.peer->role != Peer::Role::kPublisher)
      continue;
    if (link.sender.is_idle()) {
      link.send_bye();
      drop(link, error);
    } else {  // it has writes to deliver
      receiver_.fail_fetches(link.receive_state, error);
    }
  }
  for (const auto& [text, entry] : peers_) {
    PeerPtr peer = entry.lock();
    if (!peer) continue;
    std::erase_if(peer->waiting, [&](const auto& entry) {
      const TransferPtr& transfer = entry.second;
      if (!transfer->is_outgoing()) transfers_.fail(*transfer, error);
      return !transfer->is_outgoing();
    });
  }
  receiver_.shut(error);
}

void ConnectionManager::send_byes() {
  leaving_ = true;
  for (const auto& [id, link] : links_) link->framer.post(FrameType::kBye);
}

size_t ConnectionManager::undelivered_bytes() const {
  size_t total = 0;
  for (const auto& [id, link] : links_) {
    if (link->receive_state.peer) total += link->framer.undelivered();
  }
  return total;
}

void ConnectionManager::hang_up(const Error& error) {
  while (!links_.empty()) drop(*links_.begin()->second, error);
  for (const auto& [text, entry] : peers_) {
    PeerPtr peer = entry.lock();
    if (!peer) continue;
    for (const auto& [id, transfer] : std::exchange(peer->waiting, {}))
      transfers_.fail(*transfer, error);
  }
}

}  // namespace tx
