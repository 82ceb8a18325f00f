// The owner's half of the exchange in protocol/chunks.h, for one link: answers the reader's frames,
// and holds the owner's ends of the connections and the leases on them.
//
// No I/O, clock or thread. Used under the engine's lock.
#pragma once

#include <unordered_set>

#include "protocol/control_link.h"

namespace tx {

class Exporter;
class Lease;

// The owner's end of a connection. As a task, it starts the transport, accepts the connection and
// answers the reader's Open.
class OwnerEnd final : public Task, public BouncePool::Holder {
 public:
  OwnerEnd(std::shared_ptr<Exporter> exporter, uint64_t number, const OpenRequest& request);

  bool is_usable() const { return answered_ && !closed_; }
  // Sends a Key frame, unless this connection has sent that key already.
  void send_key(const Registration& registration);
  // Sends a Revoke frame, if this connection has sent that key.
  void revoke(uint64_t serial);
  // Sends Failed, and stops the leases on this connection. The reader discards their bytes.
  void fail(const std::string& why);
  void close();
  void reclaim() override;

  const uint64_t number;
  RunningTransportPtr running;
  ConnectionHandle connection;
  std::string failure;
  // Whether the bounce pool has demanded the buffers of this connection's leases back.
  bool reclaimed = false;

 private:
  void advance() override;
  void answer(const OpenAnswer& answer);

  const std::shared_ptr<Exporter> exporter_;
  const Peering peering_;
  std::string refusal_;
  bool answered_ = false, closed_ = false;
  std::unordered_set<uint64_t> keys_;
};

class Exporter : public std::enable_shared_from_this<Exporter> {
 public:
  explicit Exporter(ControlLinkPtr link) : link(std::move(link)) {}

  // For a Lease frame, `offer` is the offer that it names, or null if that has been withdrawn.
  void handle(const Frame& frame, std::string_view body, const OutgoingMessage* offer);
  // Grants a lease ahead of the offer's Head, if all its tensors are registered already. Returns
  // false, and posts no frame, if it cannot.
  bool grant(uint64_t id, const OutgoingMessage& offer);
  // The offer's leases stop reading its memory, but keep it in place for the reads in flight.
  void withdraw(uint64_t offer);
  // Called when the link ends. Closes the connections, and leaves the leases to linger.
  void on_link_closed();

  const ControlLinkPtr link;

 private:
  friend class OwnerEnd;
  friend class Lease;

  // Returns the transport to start for this request, or throws an Error that says why it is
  // refused.
  TransportSpec check(const OpenRequest& request) const;
  void on_lease(LeaseId id, std::string_view body, const OutgoingMessage* offer);
  void wake_leases_on(const OwnerEnd& end);

  std::map<uint64_t, std::shared_ptr<OwnerEnd>> ends_;
  std::map<LeaseId, std::shared_ptr<Lease>> leases_;
  // The connection on which to grant leases, by the tensors' device: the one on which the reader
  // last read a whole offer.
  std::map<int, std::weak_ptr<OwnerEnd>> last_used_;
  size_t bounce_buffers_ = 0;  // how many the leases have claimed
  WaitList waiting_for_buffers_;
};

}  // namespace tx
