// Defines the extension module tensorxfer._core. The public API, with its documentation, is in
// tensorxfer/endpoint.py.
//
// Used under the GIL.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/array.h"
#include "python/endpoint.h"
#include "python/transports.h"

namespace tx {
namespace {

std::vector<LinkRoute> routes_named(const std::vector<std::string>& names) {
  std::vector<LinkRoute> routes;
  for (const std::string& name : names) {
    auto found = std::ranges::find(kLinkRouteNames, name);
    if (found == kLinkRouteNames.end())
      throw Error(ErrorCode::kBadValue, "There is no route ", name, ".");
    routes.push_back(LinkRoute(found - kLinkRouteNames.begin()));
  }
  return routes;
}

// `preferences` is a tensorxfer._routes.Preferences.
Profile profile_of(nb::handle preferences, std::string rdma_obstacle, std::string machine,
                   std::string process) {
  auto names = [&](const char* field) {
    return nb::cast<std::vector<std::string>>(preferences.attr(field));
  };
  return {{names("names"), names("gpu"), names("automatic"),
           nb::cast<bool>(preferences.attr("allows_staging")), std::move(rdma_obstacle)},
          std::move(machine),
          std::move(process),
          {}};
}

void make_endpoint(Endpoint* self, const std::vector<std::string>& routes,
                   const std::vector<std::string>& backend_preferred_to, const Profile& profile,
                   std::string host, uint16_t port, std::optional<nb::bytes> secret,
                   size_t inline_bytes, uint64_t recv_budget, double partition_timeout,
                   nb::handle timeout) {
  Options options{routes_named(routes), std::move(host), port,
                  std::nullopt,         recv_budget,     routes_named(backend_preferred_to)};
  options.profile = profile;
  options.partition_timeout =
      std::chrono::ceil<Duration>(std::chrono::duration<double>(partition_timeout));
  if (secret) options.secret = Reader({secret->c_str(), secret->size()}).get<Secret>();
  const std::optional<Duration> default_timeout = duration_of(timeout);
  WithoutGil released;  // the host may be a name to look up
  std::construct_at(self, options, inline_bytes, default_timeout);
}

void translate(const std::exception_ptr& thrown, void*) {
  auto raise = [](const Error& error) {
    nb::object exception = to_exception(error);
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    raise(error);
  } catch (const std::bad_alloc&) {
    raise(os_error("allocate memory", ENOMEM));
  }
}

}  // namespace
}  // namespace tx

NB_MODULE(_core, module) {
  using namespace tx;
  auto any = [](const char* name) { return nb::arg(name).none(); };

  numpy::initialize();
  nb::register_exception_translator(translate);
  nb::set_leak_warnings(false);  // a daemon thread may hold an endpoint to the very end

  module.def("enable_torch", torch::enable, nb::arg("adapter"));
  module.def("check_timeout", [](nb::handle timeout) { duration_of(timeout); }, any("timeout"));
  module.def("set_pool_limit", pool::set_limit, nb::arg("bytes"));
  module.def("parse_ticket", [](std::string_view text) { return Ticket::parse(text).text(); });

  nb::class_<Operation>(module, "Operation")
      .def_prop_ro("has_ended", [](const Operation& self) { return self.transfer->done.load(); })
      .def("wait", &Operation::wait, any("timeout"))
      .def("done", &Operation::done)
      .def("cancel", &Operation::cancel)
      .def("poll", &Operation::poll)
      .def("add_done_callback", &Operation::add_done_callback, nb::arg("wake"))
      .def("abandon", &Operation::abandon)
      .def("peer", &Operation::peer)
      .def("tag", &Operation::tag)
      .def("progress", &Operation::progress)
      .def("routes", &Operation::routes);
  module.def("wait_any", &Operation::wait_any, nb::arg("operations"), any("timeout"));

  nb::class_<DropGuard>(module, "DropGuard").def_prop_ro("operation", &DropGuard::operation);

  nb::class_<Profile>(module, "Profile")
      .def(nb::new_(&profile_of), nb::arg("preferences"), nb::arg("rdma_obstacle"),
           nb::arg("machine"), nb::arg("process"));

  // Text from a peer may be invalid UTF-8, which to_str() replaces.
  auto text = [](std::string RouteReport::* field) {
    return [field](const RouteReport& self) { return nb::str(to_str(self.*field)); };
  };
  nb::class_<RouteReport>(module, "RouteReport")
      .def_ro("source", &RouteReport::source)
      .def_ro("destination", &RouteReport::destination)
      .def_ro("unroutable", &RouteReport::unroutable)
      .def_prop_ro("skipped",
                   [](const RouteReport& self) {
                     nb::typed<nb::dict, nb::str, nb::str> skipped;
                     for (const auto& [route, why] : self.skipped)
                       skipped[to_str(route)] = to_str(why);
                     return skipped;
                   })
      .def_prop_ro("route", text(&RouteReport::route))
      .def_prop_ro("device", text(&RouteReport::device))
      .def_prop_ro("peer_device", text(&RouteReport::peer_device))
      .def_prop_ro("why_not_rdma", text(&RouteReport::why_not_rdma))
      .def_prop_ro("why_gpu_is_staged", text(&RouteReport::why_gpu_is_staged));

  nb::class_<Endpoint>(module, "Endpoint")
      .def("__init__", make_endpoint, nb::arg("routes"), nb::arg("backend_preferred_to"),
           nb::arg("profile"), nb::arg("host"), nb::arg("port"), any("secret"),
           nb::arg("inline_bytes"), nb::arg("recv_budget"), nb::arg("partition_timeout"),
           any("timeout"))
      .def("open", [](Endpoint& self) { self.engine().open(); })
      .def("address", &Endpoint::address)
      .def("send", &Endpoint::send, any("value"), any("to"), any("tag"), any("timeout"))
      .def("recv", &Endpoint::recv, any("source"), any("tag"), any("into"), any("output_device"),
           any("timeout"))
      .def("recv_from", &Endpoint::recv_from, any("source"), any("tag"), any("into"),
           any("output_device"), any("timeout"))
      .def("fetch", &Endpoint::fetch, nb::arg("ticket"), any("selection"), any("into"),
           any("output_device"), any("timeout"))
      .def("isend", &Endpoint::isend, any("value"), any("to"), any("tag"))
      .def("irecv", &Endpoint::irecv, any("source"), any("tag"), any("into"), any("output_device"))
      .def("ifetch", &Endpoint::ifetch, nb::arg("ticket"), any("selection"), any("into"),
           any("output_device"))
      .def("describe", &Endpoint::describe, nb::arg("ticket"), any("timeout"))
      .def("publish", &Endpoint::publish, any("value"), nb::arg("copy"))
      .def("release", &Endpoint::release, nb::arg("ticket"))
      .def("start_worker", &Endpoint::start_worker, nb::arg("on_events"))
      .def("take_new_events", &Endpoint::take_new_events)
      .def("stats", &Endpoint::stats)
      .def("pending", &Endpoint::pending)
      .def("connect", &Endpoint::connect, any("peer"), any("timeout"))
      .def("probe", &Endpoint::probe, any("peer"), any("timeout"))
      .def("start_backend", &Endpoint::start_backend, nb::arg("route"), any("timeout"))
      .def("stop_unused_transports", &Endpoint::stop_unused_transports, any("timeout"))
      .def("close", &Endpoint::close, any("timeout"));

  bind_transports(module);
}
