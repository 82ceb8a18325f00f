#include "transport/cuda_ipc/transport.h"

#include <future>

#include "transport/common/cuda/stream.h"

namespace tx::cuda_ipc {
namespace {

using cuda::Address, cuda::Api, cuda::Context, cuda::Owned;

// How long attach() retries a handle that the driver refuses because of a stale mapping, while no
// thread is closing a mapping.
constexpr Duration kStaleMappingTimeout = 5s;

struct Key {
  uint64_t start, size;  // in the owner's address space
  cuda::IpcHandle handle;
};

// What a transport shares with its connections, mappings and requests.
struct Device {
  explicit Device(int ordinal) : context(Context::of(ordinal)), stream(ordinal) {}
  // Waits until every mapping is closed, since the process may be about to exit or to measure its
  // free GPU memory.
  ~Device() {
    auto unmapped = std::make_shared<std::promise<void>>();
    if (!error_of([&] { unmapper->post([unmapped] { unmapped->set_value(); }); })) {
      unmapped->get_future().wait();
    }
  }

  const cuda::ContextPtr context;
  cuda::Stream stream;
  // Handles are closed on a separate thread, because closing one waits for the whole device, whose
  // kernels may be waiting for a transfer.
  const ServicePtr unmapper = Service::start("tx-unmap");
};

std::atomic<size_t> mappings_closing = 0;

struct Mapping final : RemoteKey {
  struct Closing {
    explicit Closing(Owned<Address> memory) : memory(std::move(memory)) { ++mappings_closing; }
    ~Closing() {
      memory.reset();
      --mappings_closing;
    }
    std::optional<Owned<Address>> memory;
  };

  Mapping(std::shared_ptr<Device> device, const Key& key, Owned<Address> memory)
      : device(std::move(device)), key(key), memory(std::move(memory)) {}
  ~Mapping() override {
    error_of([&] { device->unmapper->discard(std::make_shared<Closing>(std::move(memory))); });
  }

  const std::shared_ptr<Device> device;
  const Key key;
  Owned<Address> memory;
};

class CopyRequest final : public cuda::StreamRequest {
 public:
  CopyRequest(std::shared_ptr<Device> device, std::vector<Read> reads)
      : device_(std::move(device)), reads_(std::move(reads)) {
    size_t size = 0;
    for (Read& read : reads_) {
      size += read.size;
      if (!read.remote) continue;
      const auto& mapping = static_cast<const Mapping&>(*read.remote);
      const uint64_t offset = read.from - mapping.key.start;
      if (offset > mapping.key.size || read.size > mapping.key.size - offset) {
        throw Error(ErrorCode::kOther, "a piece lies outside its allocation");
      }
      read.from = mapping.memory.get() + offset;
    }
    expected = device_time_for(size);
  }

 private:
  bool queue(cuda::EventFence& fence) override {
    device_->stream.queue(fence, [&] {
      for (const Read& read : reads_) device_->stream.copy(read.to, read.from, read.size);
    });
    return true;
  }

  const std::shared_ptr<Device> device_;
  std::vector<Read> reads_;
};

class IpcConnection final : public Connection {
 public:
  IpcConnection(std::shared_ptr<Device> device, const Peering& peer, bool reads)
      : device_(std::move(device)) {
    // A process cannot open its own handles, and needs none. Host memory on this route is pinned
    // memory, which only the process that has it can copy.
    const bool reaches_host = reads || peer.same_process;
    host_access = reaches_host ? Access::kDirect : Access::kNone;
    gpu_access = reads ? Access::kDirect : Access::kRegistered;
    mode = peer.same_process ? Mode::kRead : Mode::kReadByKey;
    batch_size = kGpuBatchSize;
  }

  std::unique_ptr<RemoteKey> attach(std::string_view bytes) override {
    const auto key = Reader(bytes).get<Key>();
    cuda::Result result = cuda::kSuccess;
    auto open = [&](Address* at) {
      result = cuda::api().cuIpcOpenMemHandle_v2(at, key.handle, cuda::kLazyPeerAccess);
      cuda::check("cuIpcOpenMemHandle_v2", result);
    };
    try {
      Owned<Address> memory(device_->context, open, &Api::cuIpcCloseMemHandle);
      refused_since_.reset();
      return std::make_unique<Mapping>(device_, key, std::move(memory));
    } catch (const Error&) {
      // An allocation that the owner has freed at the same address may still be mapped here. Return
      // null, so that the caller retries until that mapping has been closed.
      const Time now = Clock::now();
      if (result != cuda::kAlreadyMapped && mappings_closing == 0) throw;
      const bool is_new_attempt = now - std::exchange(last_refused_, now) > kStaleMappingTimeout;
      if (mappings_closing > 0 || !refused_since_ || is_new_attempt) refused_since_ = now;
      if (now - *refused_since_ > kStaleMappingTimeout) throw;
      return nullptr;
    }
  }

  RequestPtr read(std::vector<Read> reads) override {
    return std::make_shared<CopyRequest>(device_, std::move(reads));
  }

 private:
  const std::shared_ptr<Device> device_;
  std::optional<Time> refused_since_;
  // A long gap since this time means that the transfer which was retrying has ended.
  Time last_refused_;
};

class IpcTransport final : public Transport {
 public:
  IpcTransport(ServicePtr service, int ordinal)
      : Transport(service), device_(destroyed_on(service, std::make_shared<Device>(ordinal))) {
    bounce_device = ordinal;
    bounce_size = kGpuBounceSize;
    device_name = cuda::devices().at(ordinal).uuid;
  }

  std::unique_ptr<Registration> register_memory(uintptr_t address, size_t size, int) override {
    Key key{address, size, {}};
    TX_CUDA(cuIpcGetMemHandle, &key.handle, address);
    auto registration = std::make_unique<Registration>();
    registration->key = bytes_of(key);
    return registration;
  }

  std::unique_ptr<Connection> accept(const Peering& peer) override {
    return std::make_unique<IpcConnection>(device_, peer, false);
  }

  std::unique_ptr<Connection> connect(const Peering& peer, std::string_view) override {
    return std::make_unique<IpcConnection>(device_, peer, true);
  }

 private:
  const std::shared_ptr<Device> device_;
};

}  // namespace

TransportPtr start(ServicePtr service, int device) {
  return std::make_shared<IpcTransport>(std::move(service), device);
}

}  // namespace tx::cuda_ipc
