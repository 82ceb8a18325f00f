// A link as the exporter and the importer see it. They may outlive it, since a read may be
// impossible to stop. No I/O. Used under the engine's lock.
#pragma once

#include "protocol/framer.h"
#include "protocol/transports.h"

namespace tx {

class Sender;

class ControlLink {
 public:
  struct Facts {
    Route route;
    PeerHistoryPtr history;
    bool peer_has_only_a_ticket;
    pid_t process;
    bool direct_copy;
  };

  ControlLink(Transports& transports, Framer& framer, Sender& sender, Facts facts);

  bool is_open() const { return framer_; }
  void hang_up();
  // These do nothing once it has ended.
  void post(FrameType type, uint64_t id = 0, uint64_t arg = 0, std::string_view body = {});
  void note(Event::Level level, std::string_view text);

  // Either end of a connection that moves bytes between host memories over the link itself: by the
  // direct copy if that works, and otherwise as pushed Data.
  std::unique_ptr<Connection> make_connection();
  // Where the next bytes of a push go, or null to discard them.
  Cursor* sink(uint64_t batch);
  void on_data(uint64_t batch);
  bool expects_data() const { return !expected_.empty(); }

  Transports& transports;
  Facts facts;

 private:
  class LinkConnection;
  struct Expected;
  struct Sent;

  Framer* framer_;
  Sender* sender_;
  std::map<uint64_t, std::shared_ptr<Expected>> expected_;
};
using ControlLinkPtr = std::shared_ptr<ControlLink>;

// Owns a connection, and has the transport's service thread make it and end it. A batch that is in
// flight keeps what it needs of the connection by itself.
class ConnectionHandle {
 public:
  ConnectionHandle() = default;
  ConnectionHandle(const ConnectionHandle&) = delete;
  ~ConnectionHandle() { disconnect(); }

  // Makes it on the service thread, unless it is over the link. The task is woken at the end.
  using Make = std::function<std::unique_ptr<Connection>(Transport&)>;
  void open(RunningTransport& running, ControlLink& link, Task& task, Make make);
  // For one that has no slow calls.
  void adopt(std::unique_ptr<Connection> connection) { connection_ = std::move(connection); }
  bool opening() const { return call_ && !call_->done(); }
  // Once it is no longer opening.
  std::optional<Error> error() const { return call_ ? call_->error() : std::nullopt; }
  explicit operator bool() const { return bool(call_ || connection_); }
  Connection* operator->() const { return connection_.get(); }
  const std::shared_ptr<Connection>& get() const { return connection_; }
  // For a connection that is not opening.
  void disconnect() noexcept;

 private:
  ServicePtr service_;
  RequestPtr call_;
  std::shared_ptr<Connection> connection_;
};

}  // namespace tx
