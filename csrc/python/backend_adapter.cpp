#include "python/backend_adapter.h"

#include "python/threads.h"

namespace tx {
namespace {

// A Python reference that takes the GIL to be dropped. Only the backend thread drops one.
class Reference {
 public:
  explicit Reference(nb::object object) : object_(std::move(object)) {}
  Reference(const Reference&) = delete;
  ~Reference() {
    WithGil gil;
    object_.reset();
  }

  const nb::object& get() const { return object_; }

 private:
  nb::object object_;
};

class BackendTransport final : public Transport,
                               public std::enable_shared_from_this<BackendTransport> {
 public:
  BackendTransport(nb::object backend, bool reaches_gpus)
      : Transport(backend_service()), backend_(std::move(backend)), reaches_gpus_(reaches_gpus) {}
  ~BackendTransport() override { call_quietly("close"); }

  // Used under the GIL.
  template <class... Arguments>
  nb::object call(const char* method, const Arguments&... arguments) const {
    return call_python(backend_.get(), method, nb::make_tuple(arguments...));
  }

  // Ignores errors. It is for cleanup, which has nobody to report to and has to go on.
  template <class... Arguments>
  void call_quietly(const char* method, const Arguments&... arguments) const {
    error_of([&] { in_python([&] { call(method, arguments...); }); });
  }

  std::unique_ptr<Registration> register_memory(uintptr_t address, size_t size,
                                                int device) override;
  std::unique_ptr<Connection> accept(const Peering&) override;
  std::unique_ptr<Connection> connect(const Peering&, std::string_view address) override;

 private:
  const Reference backend_;
  const bool reaches_gpus_;
};
using BackendPtr = std::shared_ptr<BackendTransport>;

nb::bytes to_bytes(std::string_view bytes) { return nb::bytes(bytes.data(), bytes.size()); }

struct BackendRegistration final : Registration {
  BackendRegistration(BackendPtr backend, nb::object handle)
      : backend(std::move(backend)), handle(std::move(handle)) {}
  ~BackendRegistration() override { backend->call_quietly("deregister", handle.get()); }

  const BackendPtr backend;
  const Reference handle;
};

struct BackendKey final : RemoteKey {
  explicit BackendKey(nb::object attached) : attached(std::move(attached)) {}

  const Reference attached;
};

// A batch of reads. The backend thread polls it until it ends, since a Backend cannot cancel.
struct Batch : std::enable_shared_from_this<Batch> {
  void step() {
    bool ended = true;
    const std::optional<Error> error = error_of([&] { ended = in_python([&] { return poll(); }); });
    if (ended) {
      handle.reset();
      return request->finish(error);
    }
    const Time now = Clock::now();
    backend->service->post([self = shared_from_this()] { self->step(); },
                           now + backoff_after(now - began));
  }

  bool poll() {
    if (!handle) {
      const nb::object read_type = nb::module_::import_("tensorxfer.backends").attr("Read");
      nb::list list;
      for (const auto& [local, to, remote, from, size] : reads) {
        list.append(read_type(static_cast<const BackendRegistration*>(local)->handle.get(), to,
                              static_cast<const BackendKey*>(remote)->attached.get(), from, size));
      }
      handle.emplace(backend->call("read", connection->get(), list));
      began = Clock::now();
    }
    return bool(nb::bool_(backend->call("poll", handle->get())));
  }

  BackendPtr backend;
  std::shared_ptr<const Reference> connection;
  std::vector<Read> reads;
  const RequestPtr request = std::make_shared<Request>();
  std::optional<Reference> handle;
  Time began;
};

class BackendConnection final : public Connection {
 public:
  // `handle` is what Backend.connect() returned, or null at the owner's end.
  BackendConnection(BackendPtr backend, bool reaches_gpus, std::shared_ptr<const Reference> handle)
      : backend_(std::move(backend)), handle_(std::move(handle)) {
    if (!reaches_gpus) gpu_access = Access::kNone;
    batches_in_flight = 1;
  }

  std::unique_ptr<RemoteKey> attach(std::string_view key) override {
    if (disconnected_) throw Error(ErrorCode::kOther, "the connection was closed");
    return in_python([&] {
      return std::make_unique<BackendKey>(backend_->call("attach", handle_->get(), to_bytes(key)));
    });
  }

  RequestPtr read(std::vector<Read> reads) override {
    auto batch = std::make_shared<Batch>();
    batch->backend = backend_;
    batch->connection = handle_;
    batch->reads = std::move(reads);
    const RequestPtr request = batch->request;
    backend_->service->post([batch = std::move(batch)] { batch->step(); });
    return request;
  }

  void disconnect() override {
    disconnected_ = true;
    if (handle_) backend_->call_quietly("disconnect", handle_->get());
  }

 private:
  const BackendPtr backend_;
  const std::shared_ptr<const Reference> handle_;
  bool disconnected_ = false;
};

std::unique_ptr<Registration> BackendTransport::register_memory(uintptr_t address, size_t size,
                                                                int device) {
  return in_python([&] {
    const nb::object result = device == kHost ? call("register", address, size)
                                              : call("register_cuda", address, size, device);
    auto registration = std::make_unique<BackendRegistration>(shared_from_this(), result[0]);
    const nb::bytes key(result[1]);
    registration->key.assign(key.c_str(), key.size());
    return registration;
  });
}

std::unique_ptr<Connection> BackendTransport::accept(const Peering&) {
  auto connection = std::make_unique<BackendConnection>(shared_from_this(), reaches_gpus_, nullptr);
  in_python([&] {
    const nb::bytes address(backend_.get().attr("address"));
    connection->address.assign(address.c_str(), address.size());
  });
  return connection;
}

std::unique_ptr<Connection> BackendTransport::connect(const Peering&, std::string_view address) {
  return in_python([&] {
    auto handle = std::make_shared<const Reference>(call("connect", to_bytes(address)));
    return std::make_unique<BackendConnection>(shared_from_this(), reaches_gpus_,
                                               std::move(handle));
  });
}

}  // namespace

TransportPtr adapt_backend(nb::object backend, bool reaches_gpus) {
  return std::make_shared<BackendTransport>(std::move(backend), reaches_gpus);
}

}  // namespace tx
