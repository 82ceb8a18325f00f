// A link: the authenticated connection to a peer. It checks that the peer may send each frame, and
// passes the frame to the Sender, the Receiver, the Exporter, the Importer or the Writes.
// Used under the engine's lock.
#pragma once

#include "protocol/data_connections.h"
#include "protocol/writes.h"

namespace tx {

class Link final : Framer::Handler {
 public:
  // What the Connector knows when the handshake has ended.
  struct Opening {
    uint64_t id;
    bool prefers_backend;  // either side prefers a backend to this link
    Secret salt;
    PeerPtr peer;
    LinkRoute route;
    std::unique_ptr<Channel> channel;
    pid_t process;
    std::string why_not_direct;
    std::string why_not_shm;
    PeerHistoryPtr history = {};
    Duration round_trip = {};  // a first estimate
  };

  Link(Opening opening, Receiver& receiver, Writes& writes, Transports& transports,
       const Publications& publications);

  // Both throw if the link is to end, and return false if there was nothing to do.
  bool read();
  bool write();
  bool has_output() const { return sender.has_output() || (data && data->has_output()); }
  // Has its sockets raise an event when there is more to do. Returns false if there is already.
  bool prepare_to_sleep();
  // Called about once a second, to free what is unused and to check for a network partition.
  void trim();
  // Tells the peer that this side is about to disconnect, if the channel can take the frame. An
  // empty `reason` means that the endpoint is closing.
  void send_bye(std::string_view reason = {}) noexcept;
  // Fails every transfer that is using the link.
  void close(const Error& error);

  const ImporterPtr& importer();
  bool expects_pushes() const { return control_ && control_->expects_data(); }

  const uint64_t id;
  Framer framer;
  Sender sender;
  ReceiveState receive_state;
  std::shared_ptr<DataConnections> data;  // null unless the route is tcp
  const std::string why_not_shm;
  const bool prefers_backend;  // as it was when the link opened
  const PeerHistoryPtr history;
  bool received_bye = false;
  bool used = true;  // since the last check for idle links

 private:
  RegionStreamPtr sink(const Frame& frame) override { return receiver_.sink(receive_state, frame); }
  void handle(const Frame& frame, std::string& body) override;
  void on_partial_head(const Frame& frame, std::string_view body) override {
    receiver_.note_head(receive_state, frame.id, body);
  }

  bool is_between_members() const {
    return receive_state.peer && receive_state.peer->role == Peer::Role::kMember;
  }
  bool assemble(const Frame& frame, std::string_view fragment);

  const ControlLinkPtr& control();

  Receiver& receiver_;
  Writes& writes_;
  Transports& transports_;
  ControlLinkPtr control_;  // null until a transport is needed
  std::string request_;     // the fragments of a Fetch or a Write that is still arriving
};

}  // namespace tx
