// The owner's half of chunks.h, on one link: its ends of the reader's connections, and its leases.
// No I/O, clock or thread. Used under the engine's lock.
#pragma once

#include <unordered_set>

#include "protocol/control_link.h"

namespace tx {

class Exporter;
class Lease;

// The owner's end of a connection. It knows which keys it has sent, so each crosses once.
class OwnerEnd final : public Task, public BouncePool::Holder {
 public:
  OwnerEnd(std::shared_ptr<Exporter> exporter, uint64_t number, const OpenRequest& request);

  bool is_usable() const { return answered_ && !closed_; }
  void send_key(const Registration& registration);
  void revoke(uint64_t serial);
  // Tells the reader, and stops the leases. Their bytes are void.
  void fail(const std::string& why);
  void close();
  void reclaim() override;

  const uint64_t number;
  RunningTransportPtr running;
  ConnectionHandle connection;
  std::string failure;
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

  // `offer` is that of a Lease frame, unless it has been withdrawn.
  void handle(const Frame& frame, std::string_view body, const OutgoingMessage* offer);
  // Grants a lease on a warm offer, ahead of its head. False if it has posted no frame.
  bool grant(uint64_t id, const OutgoingMessage& offer);
  // Its leases stop reading its memory, but keep it in place for the reads that are in flight.
  void withdraw(uint64_t offer);
  void hang_up();

  const ControlLinkPtr link;

 private:
  friend class OwnerEnd;
  friend class Lease;

  // The transport that the reader may have, or else an Error that says why not.
  TransportSpec check(const OpenRequest& request) const;
  void on_lease(LeaseId id, std::string_view body, const OutgoingMessage* offer);
  void wake_leases_on(const OwnerEnd& end);

  std::map<uint64_t, std::shared_ptr<OwnerEnd>> ends_;
  std::map<LeaseId, std::shared_ptr<Lease>> leases_;
  std::map<int, std::weak_ptr<OwnerEnd>> last_used_;  // for whole offers, by the tensors' device
  size_t bounce_buffers_ = 0;                         // that its leases have claimed
  WaitList waiting_for_buffers_;
};

}  // namespace tx
