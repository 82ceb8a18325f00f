#include "python/platform.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/fd.h"
#include "memory/mappings.h"
#include "python/threads.h"
#include "transport/common/cuda/context.h"
#include "transport/common/cuda/gpus.h"
#include "transport/cuda_ipc/transport.h"

namespace tx {
namespace {

// Returns why this host memory must be staged and not registered, if there is a reason.
std::optional<StagingReason> inspect(const Allocation& range) {
  // UCX checks only whether the first byte is pinned, and fails if a pinned range starts later.
  if (cuda::pinned(range.start, range.size, getpagesize()) == cuda::Pinned::kPartial) {
    return StagingReason::kPartlyPinned;
  }
  if (!range.hookable && is_private_file_mapping(range.start, range.size))
    return StagingReason::kFileMapping;
  return std::nullopt;
}

nb::tuple arguments_for(const Outputs& outputs) {
  nb::list specs;
  for (const auto& [library, dtype, shape, size] : outputs.specs) {
    specs.append(nb::make_tuple(int(library), to_str(dtype), shape, size));
  }
  const auto* output_device = static_cast<const nb::object*>(outputs.output_device.get());
  return nb::make_tuple(specs, output_device ? *output_device : nb::none());
}

// Makes the tensors and finishes the request, with the error if Python raises an Exception. Others,
// such as KeyboardInterrupt, are thrown. Used under the GIL.
void make(Outputs& outputs, const nb::tuple& arguments) {
  // Each is an address or a stream, and its device.
  using OnDevices = std::vector<std::pair<uintptr_t, int>>;
  try {
    const nb::object made = call_python("tensorxfer._values.gpu", "make", arguments);
    if ((outputs.postponed = made.is_none())) return outputs.finish();
    outputs.tensors = share_with_core(nb::object(made[0]));
    for (auto [address, device] : nb::cast<OnDevices>(made[1])) {
      const uint64_t size = outputs.specs.at(outputs.regions.size()).size;
      outputs.regions.emplace_back(View(reinterpret_cast<void*>(address), size)).device = device;
    }
    auto fence = std::make_shared<cuda::EventFence>();
    for (auto [stream, device] : nb::cast<OnDevices>(made[2])) {
      const cuda::ContextPtr context = cuda::Context::of(device);
      cuda::Context::Scope scope(*context);
      fence->add(context, reinterpret_cast<cuda::Handle>(stream));
    }
    if (!fence->empty()) outputs.fence = std::move(fence);
    outputs.finish();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const nb::object code =
        call_python("tensorxfer.errors", "code_of", nb::make_tuple(error.value()));
    outputs.finish(Error(ErrorCode(nb::cast<int>(code)), text_of(error)));
  }
}

// The transport of the route kOverLink. It exists to provide a service thread and bounce buffers.
class LinkTransport final : public Transport {
 public:
  LinkTransport() : Transport(Service::start("tx-service")) {}

  // These are never called: ControlLink makes this route's connections.
  std::unique_ptr<Connection> accept(const Peering&) override { return nullptr; }
  std::unique_ptr<Connection> connect(const Peering&, std::string_view) override { return nullptr; }
};

class ProcessPlatform final : public Platform {
 public:
  explicit ProcessPlatform(std::string host) : host_(std::move(host)) {}

  std::shared_ptr<Start> start(const TransportSpec& spec) override {
    auto start = std::make_shared<Start>();
    auto run_on = [&](Service& service, std::function<TransportPtr()> make) {
      service.post([start, make] { start->finish(error_of([&] { start->transport = make(); })); });
    };
    if (spec.route == kOverLink) {
      start->transport = std::make_shared<LinkTransport>();
      start->finish();
    } else if (spec.route == kCudaIpc) {
      const ServicePtr service = Service::start("tx-service");
      run_on(*service,
             [service, device = spec.device] { return cuda_ipc::start(service, device); });
    } else {
      // A backend must be called on the thread that started it, so the closure keeps that thread
      // alive until the transport holds it.
      const ServicePtr service = backend_service();
      run_on(*service, [service, spec, host = host_] {
        return in_python([&] {
          const nb::object started = call_python(
              "tensorxfer.backends._registry", "start_transport",
              nb::make_tuple(to_str(spec.route), to_str(host), spec.rdma_only, spec.device));
          return std::move(nb::cast<StartedTransport&>(started).transport);
        });
      });
    }
    return start;
  }

  void make_outputs(std::shared_ptr<Outputs> outputs) override {
    const std::optional<Error> error = error_of([&] {
      if (!outputs_service_) outputs_service_ = start_python_service("tx-outputs");
      outputs_service_->post([outputs]() mutable {
        const std::optional<Error> error = error_of([&] {
          in_python([&] {
            if (!outputs->done()) make(*outputs, arguments_for(*outputs));
            const MayRunPython allowed;
            outputs.reset();
          });
        });
        if (error) outputs->finish(error);
      });
    });
    if (error) outputs->finish(error);
  }

  void on_leaving() override { cuda::restore_capture_mode(); }
  void on_stopped() override { outputs_service_.reset(); }

  HostCache& host_cache() override { return host_cache_; }
  Gpus& gpus() override { return cuda::gpus(); }

 private:
  const std::string host_;
  HostCache& host_cache_ = process_host_cache();
  ServicePtr outputs_service_;
};

}  // namespace

std::unique_ptr<Platform> make_platform(std::string host) {
  return std::make_unique<ProcessPlatform>(std::move(host));
}

HostCache& process_host_cache() {
  struct Instance {
    HostCache cache{inspect};
  };
  return process_singleton<Instance>().cache;
}

bool make_outputs_here(Outputs& outputs) {
  const nb::tuple arguments = arguments_for(outputs);
  if (!call_python("tensorxfer._values.gpu", "can_make_here", arguments).is(Py_True)) return false;
  try {
    make(outputs, arguments);
  } catch (const Error& error) {
    outputs.finish(error);
  }
  return true;
}

}  // namespace tx
