#include "python/transports.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "base/copier.h"
#include "base/environment.h"
#include "base/preflight.h"
#include "python/backend_adapter.h"
#include "python/platform.h"
#include "transport/common/cuda/context.h"
#include "transport/common/socket.h"
#include "transport/common/ucx_log.h"
#include "transport/nccl/transport.h"
#include "transport/nixl/transport.h"
#include "transport/ucx/transport.h"

namespace tx {
namespace {

using Settings = std::map<std::string, std::string>;

void preflight(std::string_view action, size_t threads, size_t descriptors, size_t memory) {
  require_descriptors(action, descriptors);
  require_memory(action, memory);
  require_threads(action, threads);
}

nb::bytes bytes_from(std::string_view text) { return nb::bytes(text.data(), text.size()); }
std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void bind_starting(nb::module_& module, nb::class_<StartedTransport>& transport) {
  transport
      .def("describe",
           [](StartedTransport& self, std::string device, size_t rdma_devices,
              std::string why_not_rdma) {
             self.transport->device_name = std::move(device);
             self.transport->rdma_devices = rdma_devices;
             self.transport->why_not_rdma = std::move(why_not_rdma);
           })
      .def("close", [](StartedTransport& self) { self.transport.reset(); }, Unlocked());

  module.def("adapt_backend", [](nb::object backend, bool reaches_gpus) {
    return StartedTransport{adapt_backend(std::move(backend), reaches_gpus)};
  });
#ifdef TX_HAS_UCX
  module.def(
      "start_ucx",
      [](const std::string& library, const Settings& settings, size_t workers,
         uint8_t read_methods) {
        return StartedTransport{ucx::start(library, settings, workers, read_methods)};
      },
      Unlocked());
#endif
  nb::class_<nixl::Library>(module, "Nixl")
      .def(nb::init<const std::string&>(), Unlocked())
      .def("plugins", &nixl::Library::plugins, Unlocked())
      .def(
          "start",
          [](const nixl::Library& self, const std::string& plugin, const Settings& parameters,
             size_t workers, uint8_t read_methods) {
            return StartedTransport{nixl::start(self, plugin, parameters, workers, read_methods)};
          },
          Unlocked());
  nb::class_<nccl::Library>(module, "Nccl")
      .def(nb::init<const std::string&>(), Unlocked())
      .def_ro("version", &nccl::Library::version)
      .def(
          "start",
          [](const nccl::Library& self, int device) {
            return StartedTransport{nccl::start(self, device)};
          },
          Unlocked());

  nb::class_<TemporaryEnvironment>(module, "TemporaryEnvironment")
      .def(nb::init<const Settings&>())
      .def("restore", &TemporaryEnvironment::restore);
  module.def("preflight", preflight, nb::arg("action"), nb::arg("threads"), nb::arg("descriptors"),
             nb::arg("memory"), Unlocked());
  module.def("interface_of", interface_of, Unlocked());
  module.def("hook_ucx_log", ucx::hook_log);
  module.def("check_ucx_not_inherited", ucx::WorkerTransport::check_not_inherited);
  module.def("set_cache_limit", [](size_t bytes) { process_host_cache().set_limit(bytes); });
}

void bind_gpus(nb::module_& module) {
  using namespace cuda;
  nb::class_<Device>(module, "Gpu")
      .def_ro("name", &Device::name)
      .def_ro("uuid", &Device::uuid)
      .def_ro("in_use", &Device::in_use);
  module.def("cuda_installed", installed, Unlocked());
  module.def("cuda_started", started);
  module.def("cuda_version", driver_version, Unlocked());
  module.def("gpus", devices, Unlocked());
  module.def(
      "pinned",
      [](uintptr_t address, size_t size, size_t step) { return int(pinned(address, size, step)); },
      Unlocked());
  module.def("relax_capture_mode", relax_capture_mode);
  module.def("is_capturing", [](int device, uintptr_t stream) {
    if (!std::ranges::count(devices_in_use(), device)) return false;
    const ContextPtr context = Context::of(device);
    Context::Scope scope(*context);
    return is_capturing(reinterpret_cast<Handle>(stream));
  });
}

// Binds the calls with which the conformance suite drives a transport. Each runs on the caller's
// thread, even one that the engine would make on the service thread.
void bind_direct_use(nb::module_& module, nb::class_<StartedTransport>& transport) {
  struct Batch {
    RequestPtr request;
    Copier copier = {};
  };
  using Reads =
      std::vector<std::tuple<const Registration*, uintptr_t, const RemoteKey*, uint64_t, size_t>>;
  static constexpr Peering kPeer{
      .same_process = false, .launches_first = true, .direct_copy = true, .must_read = true};

  nb::class_<Registration>(module, "Registration").def_prop_ro("key", [](const Registration& self) {
    return bytes_from(self.key);
  });
  nb::class_<RemoteKey>(module, "RemoteKey");
  nb::class_<Batch>(module, "Batch")
      .def(
          "poll",
          [](Batch& self) {
            while (!self.request->done() && self.request->progress(self.copier)) continue;
            if (!self.request->done()) return false;
            if (const std::optional<Error>& error = self.request->error()) throw *error;
            return true;
          },
          Unlocked());
  nb::class_<Connection>(module, "Connection")
      .def("attach",
           [](Connection& self, const nb::bytes& key) { return self.attach(view_of(key)); })
      .def("read",
           [](Connection& self, const Reads& list) {
             std::vector<Read> reads;
             for (auto [local, to, remote, from, size] : list)
               reads.push_back({local, to, remote, from, size});
             auto batch = std::make_unique<Batch>();
             batch->request = self.read(std::move(reads));
             return batch;
           })
      .def("disconnect", &Connection::disconnect, Unlocked());
  transport
      .def(
          "address",
          [](StartedTransport& self) { return bytes_from(self.transport->accept(kPeer)->address); })
      .def("register",
           [](StartedTransport& self, uintptr_t address, size_t size) {
             return self.transport->register_memory(address, size, kHost);
           })
      .def("connect", [](StartedTransport& self, const nb::bytes& address) {
        return self.transport->connect(kPeer, view_of(address));
      });
}

}  // namespace

void bind_transports(nb::module_& module) {
  nb::class_<StartedTransport> transport(module, "Transport");
  bind_gpus(module);
  bind_starting(module, transport);
  bind_direct_use(module, transport);
}

}  // namespace tx
