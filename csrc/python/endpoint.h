// The C++ half of tensorxfer.Endpoint: checks arguments, flattens values, starts their transfers on
// the engine, and keeps published values alive.
//
// Used under the GIL.
#pragma once

#include <nanobind/typing.h>

#include "python/operation.h"
#include "python/snapshot.h"

namespace tx {

class Endpoint {
 public:
  Endpoint(const Options& options, size_t inline_bytes, std::optional<Duration> timeout)
      : session_(std::make_shared<Session>(options, timeout)), inline_bytes_(inline_bytes) {}
  ~Endpoint();

  Engine& engine() const { return session_->usable(); }
  std::string address() const { return session_->engine->address().text(); }

  // `output_device` is a tensorxfer._values.gpu.OutputDevice, or None. `selection` is the result of
  // tensorxfer._values.selection.encode(), or None. `timeout` is as for Deadline.
  void send(nb::handle value, nb::handle to, nb::handle tag, bool share, nb::handle timeout);
  nb::object recv(nb::handle source, nb::handle tag, nb::handle into, nb::handle output_device,
                  nb::handle timeout);
  nb::object recv_from(nb::handle source, nb::handle tag, nb::handle into, nb::handle output_device,
                       nb::handle timeout);
  nb::object fetch(std::string_view ticket, nb::handle selection, nb::handle into,
                   nb::handle output_device, nb::handle timeout);
  void write(std::string_view ticket, nb::handle value, nb::handle selection, nb::handle timeout);
  OperationPtr isend(nb::handle value, nb::handle to, nb::handle tag, bool share);
  DropGuard irecv(nb::handle source, nb::handle tag, nb::handle into, nb::handle output_device);
  DropGuard ifetch(std::string_view ticket, nb::handle selection, nb::handle into,
                   nb::handle output_device, std::optional<uint64_t> watermark);
  OperationPtr iwrite(std::string_view ticket, nb::handle value, nb::handle selection);

  nb::object describe(std::string_view ticket, nb::handle timeout);

  std::string publish(nb::handle value, bool copy, bool writable);
  void raise_watermark(std::string_view ticket, uint64_t watermark) {
    engine().raise_watermark(Ticket::parse(ticket), watermark);
  }
  void release(std::string_view ticket, nb::handle timeout);

  // Starts the thread of worker.h, unless it is running already.
  void start_worker(nb::object on_events);
  // Returns the level and the text of each event that has yet to be logged.
  std::vector<std::tuple<int, nb::str>> take_new_events();
  nb::typed<nb::dict, nb::str, nb::any> stats() const;
  nb::typed<nb::list, nb::typed<nb::dict, nb::str, nb::any>> pending() const;
  void connect(nb::handle peer, nb::handle timeout) {
    reach(TransferKind::kConnect, peer, timeout);
  }
  // Connects to an address or a ticket's owner, and returns the link's route, why that is not shm,
  // why there is no direct copy, and the routes that were chosen beside it.
  std::tuple<std::string, std::string, std::string, std::vector<RouteReport>> probe(
      nb::handle peer, nb::handle timeout);
  // Starts a backend ahead of its first use, and returns why it has failed, or "".
  std::string start_backend(std::string route, nb::handle timeout);
  // Stops the backends, unless a link has used them. They start again when they are needed.
  void stop_unused_transports(nb::handle timeout);
  void close(nb::handle timeout);

 private:
  struct Publication {
    References references;
    Snapshot snapshot;
  };

  void drop_publications();
  void wait_for_writes(std::optional<uint64_t> publication, const Deadline& deadline);
  TransferPtr reach(TransferKind kind, nb::handle peer, nb::handle timeout);
  // Reuses the operation of this kind that recycle() has kept, if there is one.
  OperationPtr make_operation(TransferKind kind);
  void recycle(OperationPtr finished);
  void encode(Operation& operation, nb::handle value, Use use) const;
  OperationPtr make_send(nb::handle value, nb::handle tag, bool share);
  OperationPtr make_write(std::string_view ticket, nb::handle value, nb::handle selection);
  OperationPtr make_receive(nb::handle tag, nb::handle into, nb::handle output_device);
  OperationPtr make_fetch(std::string_view ticket, nb::handle selection, nb::handle into,
                          nb::handle output_device);

  // Declared before `session_`, so that the engine has stopped before the publications are dropped.
  std::unordered_map<uint64_t, std::shared_ptr<Publication>> publications_;
  std::shared_ptr<Session> session_;
  const size_t inline_bytes_;
  bool has_worker_ = false;
  std::array<OperationPtr, size_t(TransferKind::kProbe) + 1> spares_;
};

}  // namespace tx
