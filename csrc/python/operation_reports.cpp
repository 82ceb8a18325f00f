// The methods of Operation that report on it: its errors, its peer, its tag and its routes.
//
// Used under the GIL.
#include <nanobind/stl/shared_ptr.h>

#include "python/arguments.h"
#include "python/operation.h"

namespace tx {

Error Operation::failure() const {
  if (into_error_) return *into_error_;
  const Error& error = *transfer->error;
  const bool is_mixed = wrote_ && transfer->has_into() && error.code() != ErrorCode::kMismatch;
  return session_->engine->in_context(
      *transfer, Error(error.code(), error.what(),
                       is_mixed ? " `into` may now hold a mixture of old and new bytes." : ""));
}

void Operation::raise_failure() const {
  const Error error = failure();
  if (error.code() != ErrorCode::kPeerLost) throw error;
  nb::object exception = to_exception(error);
  exception.attr("peer") = lost_peer();
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

// Returns the transfer's peer as the caller has passed it, if the caller has.
nb::object Operation::lost_peer() const {
  if (PyUnicode_Check(named_.ptr())) return named_;
  const std::vector<PeerPtr>& members = transfer->members;
  const auto member = std::ranges::find(members, transfer->peer);
  return member == members.end() ? peer() : nb::object(named_[member - members.begin()]);
}

Error Operation::timed_out(const char* outcome) const {
  PeerPtr peer = session_->engine->peer_of(*transfer);
  const size_t members = PyTuple_Check(named_.ptr()) ? nb::len(named_) : 0;
  const std::string name = peer      ? peer->address.redacted()
                           : members ? concat("any of ", members, " peers")
                                     : "any peer";
  const std::string what =
      transfer->kind == TransferKind::kSend    ? "The send to " + name
      : transfer->kind == TransferKind::kWrite ? "The write to " + name
      : transfer->kind == TransferKind::kFetch ? "The fetch from " + name
      : is_receive() ? concat("The receive from ", name, " with ", describe_tag(transfer->tag))
                     : "Connecting to " + name;
  return Error(ErrorCode::kTimeout, what, " timed out. ", session_->usable().why_overdue(*transfer),
               " ", outcome);
}

void Operation::raise_with_self(const Error& error, nb::handle cause) {
  nb::object exception = to_exception(session_->engine->in_context(*transfer, error));
  exception.attr("transfer") = nb::cast(shared_from_this());
  if (cause) exception.attr("__cause__") = cause;
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

nb::object Operation::peer() const {
  PeerPtr peer = transfer->done ? transfer->peer : session_->usable().peer_of(*transfer);
  if (!peer) return nb::none();
  return peer->role == Peer::Role::kPublisher ? make_address(peer->address.redacted())
                                              : make_address(peer->text);
}

nb::object Operation::tag() const {
  const std::optional<std::string> text = session_->usable().tag_of(*transfer);
  return text ? decode_tag(*text) : nb::none();
}

nb::typed<nb::dict, nb::str, nb::int_> Operation::routes() const {
  nb::dict routes;
  if (!transfer->done || transfer->error) return routes;
  const auto& [route, link_bytes, backends] = transfer->bytes_by_route;
  if (link_bytes || backends.empty()) routes[name_of(route)] = link_bytes;
  for (const auto& [backend, bytes] : backends) routes[to_str(backend)] = bytes;
  return routes;
}

}  // namespace tx
