#include "core/switchboard.h"

namespace tx {
namespace {

constexpr size_t kRememberedPeers = 4096;
// Up to this many links are all polled, which is quicker than to hear of them through epoll.
constexpr size_t kLinksAlwaysPolled = 4;
constexpr Duration kIdleAfter = 5ms;

std::string describe(const Link& link) {
  const Inflow& inflow = link.inflow;
  if (inflow.route == Route::kTcp) return concat("tcp (", link.why_not_shm, ")");
  return concat("shm (process ", inflow.process,
                inflow.why_not_direct.empty() ? "" : "; no direct copy: ", inflow.why_not_direct,
                ")");
}

bool same_host(std::string_view a, std::string_view b) {
  return a == b || (is_loopback(a) && is_loopback(b) && (a == "localhost" || b == "localhost"));
}

}  // namespace

Switchboard::Switchboard(const Options& options, Poller& poller, Inbox& inbox,
                         Transports& transports, const Publications& publications)
    : inbox_(inbox),
      transports_(transports),
      ledger_(transports.ledger),
      publications_(publications),
      connector_(options, poller, publications, ledger_, *this) {}

// ---- Peers ----

PeerPtr Switchboard::peer(std::string_view text) {
  if (auto found = peers_.find(text); found != peers_.end()) {
    if (PeerPtr known = found->second.lock()) return known;
  }
  Address address = Address::parse(text);
  return find_or_add(address.id ? Peer::Role::kMember : Peer::Role::kAlias, address);
}

PeerPtr Switchboard::owner(const Ticket& ticket) {
  Address address = ticket.owner;
  address.secret = {};
  return find_or_add(Peer::Role::kOwner, address);
}

PeerPtr Switchboard::known_owner(std::string_view name) const {
  for (const auto& [text, entry] : peers_) {
    const PeerPtr peer = entry.lock();
    if (peer && peer->role == Peer::Role::kOwner && peer->history->name == name) return peer;
  }
  return nullptr;
}

PeerPtr Switchboard::find_or_add(Peer::Role role, const Address& address) {
  // No address starts with a NUL, so no text that a caller passes finds an owner by accident.
  auto& entry = peers_[role == Peer::Role::kOwner ? '\0' + address.text() : address.text()];
  PeerPtr peer = entry.lock();
  if (peer) return peer;
  peer = std::make_shared<Peer>(role, address);
  peer->history = ledger_.journal.history_of(address.redacted());
  entry = peer;
  return peer;
}

// Null if the alias has to be asked: the member that it stood for may have been replaced.
PeerPtr Switchboard::member_behind(const PeerPtr& alias, const Transfer& transfer) {
  auto serves = [&](const PeerPtr& member) {
    return !member->links.empty() || member->dialing ||
           (transfer.verb == Verb::kReceive && inbox_.has_message(transfer.tag, *member));
  };
  if (alias->dialing) return nullptr;
  if (alias->member && serves(alias->member)) return alias->member;
  for (const auto& [text, entry] : peers_) {
    PeerPtr known = entry.lock();
    if (known && known->role == Peer::Role::kMember && known->address.port == alias->address.port &&
        same_host(known->address.host, alias->address.host) && !connector_.hidden(*known) &&
        same_secret(known->address.secret, address().secret) && serves(known)) {
      remembered_.push_back(alias);
      return alias->member = known;
    }
  }
  return nullptr;
}

// ---- Transfers ----

void Switchboard::start(const TransferPtr& transfer) {
  if (transfer->peer && transfer->peer->role == Peer::Role::kAlias) {
    if (PeerPtr member = member_behind(transfer->peer, *transfer)) transfer->peer = member;
  }
  PeerPtr peer = transfer->peer;
  if (transfer->verb == Verb::kReceive && (!peer || peer->role == Peer::Role::kMember)) {
    // A receive needs no link, but only a link would tell it that its source has died.
    bool ask = peer && peer->links.empty() && !connector_.hidden(*peer) &&
               !inbox_.has_message(transfer->tag, *peer);
    if (ask) dial(peer);
    return inbox_.receive(transfer);
  }
  if (peer->links.empty()) {
    if (peer->role == Peer::Role::kOwner && !transfer->ticket.owner.id) {
      transfer->ticket = peer->ticket;
    }
    peer->waiting.emplace(transfer->id, transfer);
    return dial(peer);
  }
  Link* link = transfer->link = peer->links.front();
  activate(*link);  // an answer may follow
  if (transfer->verb == Verb::kSend) {
    if (link->sender.epoch == 0) link->sender.epoch = ++last_epoch_;
    link->sender.send(transfer);
  }
  if (transfer->verb == Verb::kFetch) inbox_.fetch(transfer, link->inflow);
  if (transfer->verb == Verb::kConnect) {
    transfer->report = {link->why_not_shm, link->inflow.why_not_direct};
    const bool has_choice = link->prefers_backend || !transports_.platform.gpus().in_use().empty();
    has_choice ? explain_routes(link->importer(), transfer)
               : ledger_.succeed(*transfer, {link->inflow.route});
  }
}

void Switchboard::cancel(const TransferPtr& transfer) {
  Link* link = transfer->link;
  if (transfer->verb == Verb::kSend && link) return link->sender.cancel(*transfer);
  if (transfer->verb == Verb::kConnect && link)
    return ledger_.fail(*transfer, *transfer->cancellation);
  if (transfer->peer && transfer->peer->waiting.erase(transfer->id)) {
    return ledger_.fail(*transfer, *transfer->cancellation);
  }
  inbox_.cancel(transfer, link && !transfer->match ? &link->inflow : nullptr);
}

void Switchboard::withdraw(uint64_t publication) {
  for (const auto& [id, link] : links_) {
    if (!link->inflow.peer) link->sender.withdraw(publication);
  }
}

// ---- Dialling ----

void Switchboard::dial(const PeerPtr& peer) {
  if (std::exchange(peer->dialing, true)) return;
  peer->lost.reset();
  if (peer->role != Peer::Role::kOwner) return connector_.dial(peer, nullptr);
  const Ticket& ticket = peer->ticket = peer->waiting.begin()->second->ticket;
  peer->reach.secret = ticket.owner.secret;
  connector_.dial(peer, &ticket);
}

void Switchboard::on_opened(Link::Opening opening, bool dialled) {
  auto& link = links_[opening.id];
  link = std::make_unique<Link>(std::move(opening), inbox_, transports_, publications_);
  activate(*link);
  const PeerPtr& peer = link->inflow.peer;
  History& history = *link->history;
  ++history.links;
  history.route = link->inflow.route;
  ledger_.note(&history, Event::kInfo, "Connected to ", history.name, " over ", describe(*link),
               ".");
  if (!peer) return;
  if (peer->role == Peer::Role::kMember) inbox_.open(link->inflow);
  if (dialled) peer->dialing = false;
  peer->links.push_back(link.get());
  peer->lost.reset();
  start_waiting(*peer);
}

void Switchboard::on_identified(const PeerPtr& alias, const Address& address) {
  PeerPtr known = alias->member = member(address);
  known->reach.host = alias->address.host;
  known->reach.port = alias->address.port;
  alias->dialing = false;
  remembered_.push_back(alias);
  for (const auto& [id, transfer] : alias->waiting) transfer->peer = known;
  start_waiting(*alias);
}

void Switchboard::on_unreachable(const PeerPtr& peer, const Error& cause) {
  peer->dialing = false;
  if (!peer->links.empty()) return;  // it has dialled us meanwhile
  Error error = about("Cannot reach", peer->history->name, cause);
  ledger_.note(peer->history.get(), Event::kWarning, error.what());
  // One bad ticket must not fail the good ones that wait for the same owner.
  bool bad_ticket = peer->role == Peer::Role::kOwner && cause.fault() == Fault::kUnauthorized;
  std::erase_if(peer->waiting, [&](const auto& entry) {
    const TransferPtr& transfer = entry.second;
    if (bad_ticket && transfer->ticket.owner.secret != peer->reach.secret) return false;
    ledger_.fail(*transfer, error);
    return true;
  });
  lose(peer, error);
  start_waiting(*peer);
}

void Switchboard::start_waiting(Peer& peer) {
  for (const auto& [id, transfer] : std::exchange(peer.waiting, {})) start(transfer);
}

void Switchboard::lose(const PeerPtr& peer, const Error& error) {
  peer->lost = error;
  inbox_.on_lost(peer);
  if (connector_.hidden(*peer)) remembered_.push_back(peer);
}

// ---- Links ----

template <class Step>
bool Switchboard::each_link(Step step) {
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
    if (cause->fault() == Fault::kLimitExceeded) link.take_leave(cause->what());
    lose(link, *cause);
    worked = true;
  }
  return worked;
}

Link* Switchboard::find(uint64_t link) const {
  auto found = links_.find(link);
  return found == links_.end() ? nullptr : found->second.get();
}

void Switchboard::lose(Link& link, const Error& cause) {
  const Error error = about("Lost", link.history->name, cause);
  const Event::Level level = link.said_goodbye ? Event::kInfo : Event::kWarning;
  if (!leaving_) ledger_.note(link.history.get(), level, error.what());
  drop(link, error);
}

void Switchboard::drop(Link& link, const Error& error) {
  auto owner = links_.extract(link.id);
  --link.history->links;
  link.framer.on_output = nullptr;
  if (active_.erase(link.id)) tcp_links_ -= link.inflow.route == Route::kTcp;
  PeerPtr peer = link.inflow.peer;
  if (peer) std::erase(peer->links, &link);
  link.close(error);
  if (peer && peer->links.empty() && !peer->dialing) lose(peer, error);
}

void Switchboard::on_event(const epoll_event& event) {
  if (!find(event.data.u64)) connector_.on_event(event.data.u64);
  // The event that ends a handshake may also bring the new link's first frames, or its end.
  if (Link* link = find(event.data.u64)) {
    link->framer.channel().notify(event.events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR));
    activate(*link);
  }
}

void Switchboard::activate(Link& link) {
  link.used = true;
  if (!active_.try_emplace(link.id, &link).second) return;
  link.framer.on_output = nullptr;
  tcp_links_ += link.inflow.route == Route::kTcp;
}

void Switchboard::set_idle_links_aside(Time now) {
  if (links_.size() <= kLinksAlwaysPolled || now < next_idle_check_) return;
  next_idle_check_ = now + kIdleAfter;
  std::erase_if(active_, [&](const auto& entry) {
    Link& link = *entry.second;
    if (std::exchange(link.used, false) || link.sender.has_output() ||
        !link.framer.channel().prepare_to_sleep(false)) {
      return false;
    }
    link.framer.on_output = [this, &link] { activate(link); };
    tcp_links_ -= link.inflow.route == Route::kTcp;
    return true;
  });
}

bool Switchboard::poll(Time now) {
  connector_.poll(now);
  set_idle_links_aside(now);
  return each_link([&](Link& link) {
    if (link.inflow.route == Route::kTcp && tcp_links_ <= kSocketsPolledDirectly) {
      link.framer.channel().notify(false);
    }
    return link.read();
  });
}

bool Switchboard::write() {
  return each_link([](Link& link) { return link.sender.has_output() && link.write(); });
}

bool Switchboard::prepare_to_sleep() {
  return std::ranges::all_of(active_, [](const auto& entry) {
    return entry.second->framer.channel().prepare_to_sleep(entry.second->sender.has_output());
  });
}

bool Switchboard::is_streaming() const {
  return std::ranges::any_of(active_, [](const auto& entry) {
    return entry.second->sender.has_output() || entry.second->expects_pushes();
  });
}

void Switchboard::trim() {
  while (remembered_.size() > kRememberedPeers) remembered_.pop_front();
  std::erase_if(peers_, [](const auto& entry) { return entry.second.expired(); });
  for (const auto& [id, link] : links_) {
    link->framer.trim();  // which may find that its peer has fallen silent
    if (link->framer.on_output && !link->framer.channel().prepare_to_sleep(false)) activate(*link);
  }
  ledger_.journal.trim();
}

// ---- Closing ----

void Switchboard::stop_receiving(const Error& error) {
  for (auto next = links_.begin(); next != links_.end();) {
    Link& link = *(next++)->second;
    if (!link.inflow.peer || link.inflow.peer->role != Peer::Role::kOwner) continue;
    link.take_leave();
    drop(link, error);
  }
  for (const auto& [text, entry] : peers_) {
    PeerPtr peer = entry.lock();
    if (!peer) continue;
    std::erase_if(peer->waiting, [&](const auto& entry) {
      const TransferPtr& transfer = entry.second;
      if (transfer->verb != Verb::kSend) ledger_.fail(*transfer, error);
      return transfer->verb != Verb::kSend;
    });
  }
  inbox_.shut(error);
}

void Switchboard::say_goodbye() {
  leaving_ = true;
  for (const auto& [id, link] : links_) link->framer.post(FrameType::kBye);
}

size_t Switchboard::undelivered_bytes() const {
  size_t total = 0;
  for (const auto& [id, link] : links_) {
    const size_t bytes = link->framer.unwritten() + link->framer.channel().undelivered();
    if (link->inflow.peer && bytes > sizeof(Frame)) total += bytes;  // more than the Bye
  }
  return total;
}

void Switchboard::hang_up(const Error& error) {
  while (!links_.empty()) drop(*links_.begin()->second, error);
  for (const auto& [text, entry] : peers_) {
    PeerPtr peer = entry.lock();
    if (!peer) continue;
    for (const auto& [id, transfer] : std::exchange(peer->waiting, {}))
      ledger_.fail(*transfer, error);
  }
}

}  // namespace tx
