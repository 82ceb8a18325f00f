// Keeps an endpoint's peers and links. It takes each transfer to its peer's link, dials that peer
// if there is none, polls the links, and fails what depends on a link when that link ends. Used
// under the engine's lock.
#pragma once

#include "engine/data_dialer.h"

namespace tx {

class ConnectionManager final : Connector::Listener {
 public:
  ConnectionManager(const Options& options, Poller& poller, Receiver& receiver, Writes& writes,
                    Transports& transports, const Publications& publications);

  const Address& address() const { return connector_.address(); }

  // Return the peer that an address names, or the publisher of a ticket. The first throws
  // kBadValue.
  PeerPtr peer(std::string_view address);
  PeerPtr publisher(const Ticket& ticket);
  // Returns the publisher whose address without the secret is `name`, or null.
  PeerPtr known_publisher(std::string_view name) const;

  void start(const TransferPtr& transfer);
  // The transfer's `cancellation` must be set.
  void cancel(const TransferPtr& transfer);
  void withdraw(uint64_t publication);
  void resume_fetches(uint64_t publication);

  void on_event(const epoll_event& event);
  // Both return false if there was nothing to do.
  bool poll(Time now);
  bool write();
  bool prepare_to_sleep();
  Time next_timer(Time now) const;
  // Whether something may happen that only epoll would report.
  bool uses_sockets() const { return tcp_links_ > kSocketsPolledDirectly || connector_.busy(); }
  bool has_data_connections() const { return data_dialer_.has_connections(); }
  bool has_idle_links() const { return active_.size() < links_.size(); }
  // Whether a link is in the middle of a stream, and so will be readable or writable very soon.
  bool is_streaming() const;
  void trim();

  // The steps of closing, in order. The first fails every transfer except the sends and the writes.
  void stop_receiving(const Error& error);
  void send_byes();
  size_t undelivered_bytes() const;
  void hang_up(const Error& error);

  size_t link_count() const { return links_.size(); }

 private:
  // With only a few sockets, reading each is quicker than asking epoll first.
  static constexpr size_t kSocketsPolledDirectly = 2;

  struct TextHash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  PeerPtr member(const Address& address) override {
    return find_or_add(Peer::Role::kMember, address);
  }
  void on_opened(Link::Opening opening, DataAccess access) override;
  Secret admit_data(uint64_t link_number) override { return data_dialer_.admit(link_number); }
  void on_data_accepted(uint64_t link_number, Connector::DataOpening opening) override {
    data_dialer_.on_accepted(link_number, std::move(opening));
  }
  void on_data_dialled(uint64_t link, std::optional<Connector::DataOpening> opening) override {
    data_dialer_.on_dialled(link, std::move(opening));
  }
  void on_identified(const PeerPtr& alias, const Address& address) override;
  void on_unreachable(const PeerPtr& peer, const Error& error, bool answered) override;

  // Returns null if the link has ended.
  Link* find(uint64_t link) const;
  void lose(Link& link, const Error& cause);
  PeerPtr find_or_add(Peer::Role role, const Address& address);
  PeerPtr resolve_alias(const PeerPtr& alias, const Transfer& transfer);
  void start_list_receive(const TransferPtr& receive);
  void watch_source(const PeerPtr& source, std::string_view tag);
  void dial(const PeerPtr& peer);
  void redial_if_due(Time now);
  void start_waiting(Peer& peer);
  void lose(const PeerPtr& peer, const Error& error);
  template <class Step>
  bool each_link(Step step);
  void drop(Link& link, const Error& error);
  void activate(Link& link);
  void deactivate_idle_links(Time now);

  Receiver& receiver_;
  Writes& writes_;
  Transports& transports_;
  TransferTable& transfers_;
  const Publications& publications_;
  Connector connector_;
  DataDialer data_dialer_{connector_};

  // A peer lives as long as a link, a message or a transfer refers to it.
  std::unordered_map<std::string, std::weak_ptr<Peer>, TextHash, std::equal_to<>> peers_;
  // These peers are kept longer, since what is known of them could not be learnt again.
  std::deque<PeerPtr> remembered_;
  std::map<PeerPtr, Time> redials_;  // the aliases that a connect waits for, with the next attempt
  std::map<uint64_t, std::unique_ptr<Link>> links_;
  // The links that each poll reads. An idle link becomes active again on an epoll event, or when it
  // has something to write.
  std::map<uint64_t, Link*> active_;
  Time next_idle_check_;
  size_t tcp_links_ = 0;  // among the active ones
  uint64_t last_epoch_ = 0;
  bool leaving_ = false;  // Bye has been sent, so peers are expected to disconnect
};

}  // namespace tx
