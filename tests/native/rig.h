// An endpoint with no sockets, threads or clock: the real Inbox, Links and Transports, and in place
// of the Engine and the Switchboard, only what they do to those. The test gives it its channels.
#pragma once

#include "core/link.h"
#include "fabric.h"

namespace tx::test {

class Rig {
 public:
  struct Wiring {
    Route route;
    bool direct;
    bool prefers_backend;
  };

  Rig(uint64_t id, uint64_t budget, Fabric& fabric, Preferences preferences)
      : platform(fabric),
        transports({std::move(preferences), "machine", concat("process ", id), {}}, platform,
                   ledger),
        inbox(transports, copier, budget) {}

  void set_time(Time now) {
    ledger.now = now;
    transports.scheduler.set_time(now);
  }

  // Polls one request. False if it could only wait.
  bool progress() {
    struct {
      void lock() {}
      void unlock() {}
    } no_lock;
    return transports.scheduler.progress(no_lock, copier);
  }

  // With no peer, the other side holds only a ticket.
  Link& connect(uint64_t link_id, const PeerPtr& peer, pid_t process, Wiring wiring,
                std::unique_ptr<Channel> channel) {
    Link::Opening opening{};
    opening.id = link_id;
    opening.prefers_backend = wiring.prefers_backend;
    opening.history = ledger.journal.history_of(concat("process ", process));
    opening.peer = peer;
    opening.route = wiring.route;
    opening.channel = std::move(channel);
    opening.process = process;
    opening.why_not_direct = wiring.direct && wiring.route == Route::kShm ? "" : "it is off";
    auto& link = links[link_id];
    link = std::make_unique<Link>(std::move(opening), inbox, transports, publications);
    if (!peer) return *link;
    if (peer->role == Peer::Role::kMember) inbox.open(link->inflow);
    peer->links.push_back(link.get());
    peer->lost.reset();
    return *link;
  }

  // A send and a fetch need a peer that has a link.
  TransferPtr send(const PeerPtr& peer, std::string tag, const Payload& value) {
    TransferPtr send = open(Verb::kSend, peer, std::move(tag), value);
    send->parcel.fill(send->payload, false);
    Sender& sender = (send->link = peer->links.front())->sender;
    if (sender.epoch == 0) sender.epoch = ++last_epoch_;
    sender.send(send);
    return send;
  }

  TransferPtr receive(const PeerPtr& peer, std::string tag, const Payload& into) {
    TransferPtr receive = open(Verb::kReceive, peer, std::move(tag), into);
    inbox.receive(receive);
    return receive;
  }

  TransferPtr fetch(const PeerPtr& owner, const Ticket& ticket, const Payload& into) {
    TransferPtr fetch = open(Verb::kFetch, owner, "", into);
    fetch->ticket = ticket;
    inbox.fetch(fetch, (fetch->link = owner->links.front())->inflow);
    return fetch;
  }

  void cancel(const TransferPtr& transfer, Fault why) {
    if (transfer->done || transfer->cancellation) return;
    transfer->cancellation = Error(why, "It was given up.");
    Link* link = transfer->link;
    if (transfer->verb == Verb::kSend) return link->sender.cancel(*transfer);
    inbox.cancel(transfer, link && !transfer->match ? &link->inflow : nullptr);
  }

  // For a receive that has succeeded. Both return false if it keeps its message.
  bool put_back(Transfer& receive) {
    if (!take_back(receive)) return false;
    inbox.put_back(receive, receive.cancellation.emplace(Fault::kCancelled, "It was dropped."));
    return true;
  }

  // Also for one that has failed.
  bool match_again_if_it_overtakes(const TransferPtr& receive) {
    if (!inbox.overtakes(*receive) || (!receive->error && !take_back(*receive))) return false;
    inbox.match_again(receive);
    return true;
  }

  Ticket publish(const Payload& value) {
    Ticket ticket{{}, ++publications.last_id};
    ticket.owner.secret = publications.key_of(ticket.publication);
    publications.live.emplace(ticket.publication, value);
    return ticket;
  }

  void release(uint64_t publication) {
    if (!publications.live.erase(publication)) return;
    for (const auto& [id, link] : links) {
      if (!link->inflow.peer) link->sender.withdraw(publication);
    }
  }

  void drop(Link& link, const Error& error) {
    const auto alive = links.extract(link.id);
    const PeerPtr peer = link.inflow.peer;
    if (peer) std::erase(peer->links, &link);
    link.close(error);
    if (peer && peer->links.empty()) lose(peer, error);
  }

  void lose(const PeerPtr& peer, const Error& error) {
    peer->lost = error;
    inbox.on_lost(peer);
  }

  // Ends all but the sends.
  void begin_closing() {
    if (std::exchange(closing, true)) return;
    publications.closed = true;
    while (!publications.live.empty()) release(publications.live.begin()->first);
    for (auto next = links.begin(); next != links.end();) {
      Link& link = *(next++)->second;
      if (link.inflow.peer && link.inflow.peer->role == Peer::Role::kOwner) drop(link, closed());
    }
    inbox.shut(closed());
  }

  void hang_up() {
    begin_closing();
    while (!links.empty()) drop(*links.begin()->second, closed());
    transports.close();
  }

  void check_empty() const {
    check(ledger.pending == 0 && ledger.pending_sends == 0, "a transfer never ends");
    check(inbox.queued_messages() == 0 && inbox.queued_bytes() == 0, "the inbox keeps something");
    check(!inbox.pulling() && !inbox.copying() && !inbox.reading(), "the inbox stays busy");
  }

  FakePlatform platform;
  Ledger ledger;  // its `unclaimed` lists every transfer, in the order of their ends
  Publications publications;
  Copier copier;
  Transports transports;
  Inbox inbox;
  std::map<uint64_t, std::unique_ptr<Link>> links;
  bool closing = false;

 private:
  static Error closed() { return Error(Fault::kClosed, "The endpoint is closed."); }

  // The simulated GPU's memory is the host's.
  bool take_back(Transfer& receive) const {
    auto download = [](const Region& from, std::byte* to) {
      pack(from.view, 0, from.view.size, to);
    };
    return !closing && !error_of([&] { Inbox::take_back(receive, download); });
  }

  TransferPtr open(Verb verb, const PeerPtr& peer, std::string tag, const Payload& payload) {
    auto transfer = std::make_shared<Transfer>(verb);
    transfer->peer = peer;
    transfer->tag = std::move(tag);
    transfer->payload = payload;
    transfer->detached = true;
    transfer->where = Where::kHost;
    if (verb != Verb::kFetch && transfer->has_into()) {
      transfer->parcel.describe(payload, transfer->tag);
    }
    ledger.open(*transfer);
    return transfer;
  }

  uint64_t last_epoch_ = 0;
};

// The parts of a channel that concern only sleeping and closing, which a Rig never does.
class MemoryChannel : public Channel {
  void notify(bool) override {}
  bool prepare_to_sleep(bool) override { return true; }
  size_t undelivered() const override { return 0; }
  void trim() override {}
};

}  // namespace tx::test
