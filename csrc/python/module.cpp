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

#include "python/arguments.h"
#include "python/array.h"
#include "python/delta.h"
#include "python/endpoint.h"
#include "python/methods.h"
#include "python/rebuild.h"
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

// Allocates a tensor in the shared pool. New pages take long, so the GIL is released for them.
nb::object make_shared_tensor(uint8_t library, std::string_view dtype, size_t itemsize,
                              const std::vector<int64_t>& shape, size_t size) {
  // The kernel would rather end a process than refuse it shared memory, so the memory that is left
  // is checked whenever the pool has grown by this much.
  constexpr size_t kCheckedGrowth = 16 * MiB;
  static size_t unchecked = 0;
  pool::Block block = shared::reuse(size);
  if (!block) {
    auto fits = [&] {
      return pool::size_class(size + pool::kAlignment) <=
             nb::cast<size_t>(call_python("tensorxfer._system.settings", "available_memory", {}));
    };
    if ((unchecked += size) >= kCheckedGrowth && !fits() && (shared::trim(kNever), !fits())) {
      throw os_error(concat("allocate ", size, " bytes of shared memory"), ENOMEM);
    }
    unchecked %= kCheckedGrowth;
    WithoutGil released;
    block = shared::allocate(size);
  }
  return wrap(block, Library(library), dtype, itemsize, shape);
}

// Returns the shape that the indices of tx.at() give a tensor, or throws why they do not fit it.
std::vector<int64_t> shape_of_part(const std::vector<int64_t>& shape, nb::handle indices) try {
  std::vector<Axis> axes;
  for (int64_t extent : shape) axes.emplace_back(extent, 0);
  Indexer indexer(false);
  return apply_packed(indexer, {View(nullptr, 1, axes), shape}, 1, indices).shape;
} catch (const Error& error) {
  throw Error(ErrorCode::kBadValue, "The index of tx.at() ", error.what(), ".");
}

}  // namespace
}  // namespace tx

NB_MODULE(_core, module) {
  using namespace tx;
  auto any = [](const char* name) { return nb::arg(name).none(); };

  numpy::initialize();
  nb::register_exception_translator(raise_in_python);
  nb::set_leak_warnings(false);  // a daemon thread may hold an endpoint to the very end

  module.def("enable_torch", torch::enable, nb::arg("adapter"));
  module.def("check_timeout", [](nb::handle timeout) { duration_of(timeout); }, any("timeout"));
  module.def("set_pool_limit", pool::set_limit, nb::arg("bytes"));
  module.def("native_method", native_method, nb::arg("declaration"));
  module.def("make_shared_tensor", make_shared_tensor, nb::arg("library"), nb::arg("dtype"),
             nb::arg("itemsize"), nb::arg("shape"), nb::arg("size"));
  module.def("shape_of_part", shape_of_part, nb::arg("shape"), nb::arg("indices"));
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
      .def("fetch", &Endpoint::fetch, nb::arg("ticket"), any("selection"), any("into"),
           any("output_device"), any("timeout"))
      .def("write", &Endpoint::write, nb::arg("ticket"), any("value"), any("selection"),
           any("timeout"))
      .def("isend", &Endpoint::isend, any("value"), any("to"), any("tag"), nb::arg("share"))
      .def("irecv", &Endpoint::irecv, any("source"), any("tag"), any("into"), any("output_device"))
      .def("ifetch", &Endpoint::ifetch, nb::arg("ticket"), any("selection"), any("into"),
           any("output_device"), any("watermark") = nb::none())
      .def("iwrite", &Endpoint::iwrite, nb::arg("ticket"), any("value"), any("selection"))
      .def("describe", &Endpoint::describe, nb::arg("ticket"), any("timeout"))
      .def("publish", &Endpoint::publish, any("value"), nb::arg("copy"), nb::arg("writable"))
      .def("raise_watermark", &Endpoint::raise_watermark, nb::arg("ticket"), nb::arg("watermark"))
      .def("release", &Endpoint::release, nb::arg("ticket"), any("timeout"))
      .def("start_worker", &Endpoint::start_worker, nb::arg("on_events"))
      .def("take_new_events", &Endpoint::take_new_events)
      .def("stats", &Endpoint::stats)
      .def("pending", &Endpoint::pending)
      .def("connect", &Endpoint::connect, any("peer"), any("timeout"))
      .def("probe", &Endpoint::probe, any("peer"), any("timeout"))
      .def("start_backend", &Endpoint::start_backend, nb::arg("route"), any("timeout"))
      .def("stop_unused_transports", &Endpoint::stop_unused_transports, any("timeout"))
      .def("close", &Endpoint::close, any("timeout"));

  bind_deltas(module);
  bind_transports(module);
}
