// An endpoint with no sockets, threads or clock, which the fuzzer and the simulation drive.
//
// It has the real Receiver, Links and Transports. In place of the Engine and the ConnectionManager,
// it makes only the calls that they would make on those objects. The test supplies each link's
// Channel and sets the time. Single-threaded.
#pragma once

#include "fake_fabric.h"
#include "protocol/link.h"

namespace tx::test {

class TestEndpoint {
 public:
  struct LinkOptions {
    LinkRoute route;
    bool direct;  // whether the direct copy is allowed; only shm can use it
    bool prefers_backend;
    Duration round_trip = {};
  };

  TestEndpoint(uint64_t id, uint64_t budget, Fabric& fabric, Preferences preferences)
      : platform(fabric),
        transports({std::move(preferences), "machine", concat("process ", id), {}}, platform,
                   transfers),
        receiver(transports, copier, budget) {}

  void set_time(Time now) {
    transfers.now = now;
    transports.scheduler.set_time(now);
  }

  // Polls one request. Returns false if no request made progress.
  bool progress() {
    struct {
      void lock() {}
      void unlock() {}
    } no_lock;
    return transports.scheduler.progress(no_lock, copier);
  }

  // Opens a link over `channel`. `peer` is null if the other side is a reader that holds only a
  // ticket.
  Link& connect(uint64_t link_id, const PeerPtr& peer, pid_t process, LinkOptions options,
                std::unique_ptr<Channel> channel) {
    Link::Opening opening{};
    opening.id = link_id;
    opening.prefers_backend = options.prefers_backend;
    opening.history = transfers.event_log.history_of(concat("process ", process));
    opening.peer = peer;
    opening.route = options.route;
    opening.channel = std::move(channel);
    opening.process = process;
    opening.round_trip = options.round_trip;
    opening.why_not_direct = options.direct && options.route == LinkRoute::kShm ? "" : "it is off";
    auto& link = links[link_id];
    link = std::make_unique<Link>(std::move(opening), receiver, writes, transports, publications);
    if (!peer) return *link;
    if (peer->role == Peer::Role::kMember) receiver.open(link->receive_state);
    peer->links.push_back(link.get());
    peer->lost.reset();
    return *link;
  }

  // A send, a write and a fetch need a peer that has a link.
  TransferPtr send(const PeerPtr& peer, std::string tag, const Payload& value) {
    TransferPtr send = open(TransferKind::kSend, peer, std::move(tag), value);
    send->message.fill(send->payload, false);
    Sender& sender = (send->link = peer->links.front())->sender;
    if (sender.epoch == 0) sender.epoch = ++last_epoch_;
    sender.send(send);
    return send;
  }

  TransferPtr write(const PeerPtr& owner, const Ticket& ticket, const Payload& value) {
    TransferPtr write = open(TransferKind::kWrite, owner, concat(ticket.publication), value);
    write->ticket = ticket;
    write->message.fill(write->payload, false);
    Sender& sender = (write->link = owner->links.front())->sender;
    if (sender.epoch == 0) sender.epoch = ++last_epoch_;
    sender.send(write);
    return write;
  }

  // With no source, it receives from anyone.
  TransferPtr receive(const std::vector<PeerPtr>& sources, std::string tag, const Payload& into) {
    const PeerPtr peer = sources.size() == 1 ? sources.front() : nullptr;
    TransferPtr receive = open(TransferKind::kReceive, peer, std::move(tag), into);
    if (sources.size() > 1) receive->members = sources;
    receiver.receive(receive);
    return receive;
  }

  TransferPtr fetch(const PeerPtr& owner, const Ticket& ticket, const Payload& into,
                    std::string request = "") {
    TransferPtr fetch = open(TransferKind::kFetch, owner, "", into);
    fetch->ticket = ticket;
    fetch->request = std::move(request);
    receiver.fetch(fetch, (fetch->link = owner->links.front())->receive_state);
    return fetch;
  }

  void cancel(const TransferPtr& transfer, ErrorCode why) {
    if (transfer->done || transfer->cancellation) return;
    transfer->cancellation = Error(why, "It was given up.");
    Link* link = transfer->link;
    if (transfer->is_outgoing()) return link->sender.cancel(*transfer);
    receiver.cancel(transfer, link && !transfer->match ? &link->receive_state : nullptr);
  }

  // Puts back the message of a receive that has succeeded. Returns false if the receive has to keep
  // its message.
  bool put_back(Transfer& receive) {
    if (!copy_to_blocks(receive)) return false;
    receiver.put_back(receive,
                      receive.cancellation.emplace(ErrorCode::kCancelled, "It was dropped."));
    return true;
  }

  // If a receive that has ended, with or without an error, overtakes a message that was put back,
  // matches that receive again. Returns false if the receive keeps its result.
  bool match_again_if_it_overtakes(const TransferPtr& receive) {
    if (!receiver.overtakes(*receive) || (!receive->error && !copy_to_blocks(*receive)))
      return false;
    receiver.match_again(receive);
    return true;
  }

  Ticket publish(Payload value, bool writable) {
    value.writable = writable;
    Ticket ticket{{}, ++publications.last_id};
    ticket.owner.secret = publications.key_of(ticket.publication);
    publications.live.emplace(ticket.publication, value);
    return ticket;
  }

  void raise_watermark(uint64_t publication, uint64_t watermark) {
    if (!publications.raise_watermark(publication, watermark)) return;
    for (const auto& [id, link] : links) link->sender.resume(publication);
  }

  void release(uint64_t publication) {
    if (!publications.live.erase(publication)) return;
    for (const auto& [id, link] : links) {
      if (!link->receive_state.peer) link->sender.withdraw(publication);
    }
    writes.cancel(publication);
  }

  void drop(Link& link, const Error& error) {
    const auto alive = links.extract(link.id);
    const PeerPtr peer = link.receive_state.peer;
    if (peer) std::erase(peer->links, &link);
    link.close(error);
    if (peer && peer->links.empty()) mark_lost(peer, error);
  }

  void mark_lost(const PeerPtr& peer, const Error& error) {
    peer->lost = error;
    receiver.on_lost(peer);
  }

  // Starts to close: releases the publications and ends the receives and fetches. Sends and writes
  // go on.
  void begin_closing() {
    if (std::exchange(closing, true)) return;
    publications.closed = true;
    while (!publications.live.empty()) release(publications.live.begin()->first);
    for (auto next = links.begin(); next != links.end();) {
      Link& link = *(next++)->second;
      if (!link.receive_state.peer || link.receive_state.peer->role != Peer::Role::kPublisher)
        continue;
      link.sender.is_idle() ? drop(link, closed())
                            : receiver.fail_fetches(link.receive_state, closed());
    }
    receiver.shut(closed());
  }

  // Closes at once, without waiting for the sends.
  void close() {
    begin_closing();
    while (!links.empty()) drop(*links.begin()->second, closed());
    transports.close();
  }

  // Checks that no transfer or message is left.
  void check_empty() const {
    check(transfers.unfinished().empty() && transfers.pending_sends == 0, "a transfer never ends");
    check(writes.empty(), "a peer's write never ends");
    check(receiver.queued_messages() == 0 && receiver.queued_bytes() == 0,
          "the receiver still has queued messages");
    check(!receiver.pulling() && !receiver.copying() && !receiver.reading(),
          "the receiver stays busy");
  }

  FakePlatform platform;
  TransferTable transfers;  // `transfers.unclaimed` lists the transfers in the order they ended
  Publications publications;
  Copier copier;
  Transports transports;
  Receiver receiver;
  Writes writes{receiver, transports, publications};
  std::map<uint64_t, std::unique_ptr<Link>> links;
  bool closing = false;

 private:
  static Error closed() { return Error(ErrorCode::kClosed, "The endpoint is closed."); }

  // The fake GPU's memory is host memory, so a download is a plain copy.
  bool copy_to_blocks(Transfer& receive) const {
    auto download = [](const Region& from, std::byte* to) {
      pack(from.view, 0, from.view.size, to);
    };
    return !closing && !error_of([&] { Receiver::copy_to_blocks(receive, download); });
  }

  TransferPtr open(TransferKind kind, const PeerPtr& peer, std::string tag,
                   const Payload& payload) {
    auto transfer = std::make_shared<Transfer>(kind);
    transfer->peer = peer;
    transfer->tag = std::move(tag);
    transfer->payload = payload;
    transfer->detached = true;
    transfer->output_location = OutputLocation::kHost;
    if (kind != TransferKind::kFetch && transfer->has_into()) {
      transfer->message.describe(payload, transfer->tag);
    }
    transfers.open(*transfer);
    return transfer;
  }

  uint64_t last_epoch_ = 0;
};

// The base of the tests' in-memory channels. It stubs out the methods that are only for sleeping
// and for a graceful close, which a TestEndpoint never calls.
class MemoryChannel : public Channel {
  void notify(bool) override {}
  bool prepare_to_sleep(bool) override { return true; }
  size_t undelivered() const override { return 0; }
  void trim() override {}
};

}  // namespace tx::test
