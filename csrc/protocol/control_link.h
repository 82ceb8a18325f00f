// The handle through which the exporter and the importer send frames on a link. They may outlive
// the link, because a read may be impossible to stop, so the handle stays valid after the link has
// ended. This file also has ConnectionHandle, with which both own their connections.
//
// No I/O. Used under the engine's lock.
#pragma once

#include "protocol/framer.h"
#include "protocol/transports.h"

namespace tx {

class Sender;

class ControlLink {
 public:
  // The link's properties. `process` is the peer's, and `direct_copy` says whether this process can
  // read the peer's memory with process_vm_readv.
  struct Properties {
    LinkRoute route;
    PeerHistoryPtr history;
    bool opened_by_ticket;
    pid_t process;
    bool direct_copy;
  };

  ControlLink(Transports& transports, Framer& framer, Sender& sender, Properties properties);

  bool is_open() const { return framer_; }
  // Called when the link ends.
  void on_link_closed();
  // post() queues a frame, and note() logs an event. Both do nothing once the link has ended.
  void post(FrameType type, uint64_t id = 0, uint64_t arg = 0, std::string_view body = {});
  void note(Event::Level level, std::string_view text);

  // Makes either end of a connection that needs no backend. It moves host memory by the direct copy
  // if that works, and otherwise as pushed Data frames on the link.
  std::unique_ptr<Connection> make_connection();
  // Returns where the bytes of a pushed batch go, or null if they are to be discarded.
  RegionStreamPtr sink(uint64_t batch);
  // Called after each pushed Data frame. Completes the batch if all its bytes have arrived.
  void on_data(uint64_t batch);
  // Fails the pushed batches that are on their way.
  void on_data_lost();
  bool expects_data() const { return !expected_.empty(); }

  Transports& transports;
  Properties properties;

 private:
  class LinkConnection;
  struct PushReceive;
  struct PushSend;

  Framer* framer_;
  Sender* sender_;
  std::map<uint64_t, std::shared_ptr<PushReceive>> expected_;
};
using ControlLinkPtr = std::shared_ptr<ControlLink>;

// Owns a connection, which it opens and disconnects on the transport's service thread. A batch that
// is in flight holds the parts of the connection that it needs, so it may outlive this handle.
class ConnectionHandle {
 public:
  ConnectionHandle() = default;
  ConnectionHandle(const ConnectionHandle&) = delete;
  ~ConnectionHandle() { disconnect(); }

  using Make = std::function<std::unique_ptr<Connection>(Transport&)>;
  // Calls `make` on the service thread, and wakes `task` when it has returned. On the route
  // kOverLink, the link makes the connection at once instead.
  void open(RunningTransport& running, ControlLink& link, Task& task, Make make);
  // Takes a connection that has no slow calls, and so needs no service thread.
  void adopt(std::unique_ptr<Connection> connection) { connection_ = std::move(connection); }
  bool opening() const { return call_ && !call_->done(); }
  // Why open() failed. Valid once opening() is false.
  std::optional<Error> error() const { return call_ ? call_->error() : std::nullopt; }
  explicit operator bool() const { return bool(call_ || connection_); }
  Connection* operator->() const { return connection_.get(); }
  const std::shared_ptr<Connection>& get() const { return connection_; }
  // Must not be called while opening() is true.
  void disconnect() noexcept;

 private:
  ServicePtr service_;
  RequestPtr call_;
  std::shared_ptr<Connection> connection_;
};

}  // namespace tx
