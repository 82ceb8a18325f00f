#include "transport/common/cuda/gpus.h"

#include <map>

#include "transport/common/cuda/stream.h"
#include "transport/transport.h"

namespace tx::cuda {
namespace {

// One Stream for each device, made on first use.
class Streams {
 public:
  // Returns null if the device's stream needs prepare() first.
  Stream* find(int device, Stream::Needs needs) {
    std::lock_guard lock(mutex_);
    const auto found = streams_.find(device);
    return found != streams_.end() && found->second->has(needs) ? found->second.get() : nullptr;
  }

  // A slow call, only for the service thread.
  void prepare(int device, Stream::Needs needs) {
    if (!find(device, Stream::Needs::kNothing)) {
      auto stream = std::make_unique<Stream>(device);
      std::lock_guard lock(mutex_);
      streams_.emplace(device, std::move(stream));
    }
    find(device, Stream::Needs::kNothing)->prepare(needs);
  }

 private:
  std::mutex mutex_;
  std::map<int, std::unique_ptr<Stream>> streams_;
};

class StagingRequest final : public StreamRequest {
 public:
  StagingRequest(std::shared_ptr<Streams> streams, ServicePtr service,
                 const std::vector<StagedPiece>& pieces, Direction direction, int buffer_device)
      : streams_(std::move(streams)),
        service_(std::move(service)),
        direction_(direction),
        packed_on_host_(buffer_device == kHost) {
    for (const StagedPiece& piece : pieces) {
      by_device_[std::max(buffer_device, piece.region->device)].push_back(piece);
    }
    expected = device_time_for(pieces.back().packed + pieces.back().size - pieces.front().packed);
  }

 private:
  bool queue(EventFence& fence) override {
    if (preparing_ && !preparing_->done()) return false;
    if (preparing_ && preparing_->error()) throw *preparing_->error();
    for (auto& [device, pieces] : by_device_) {
      std::erase_if(pieces, [](const StagedPiece& piece) { return !piece.region->intact(); });
      const Stream::Needs needs = Stream::needs_of(pieces, packed_on_host_);
      if (streams_->find(device, needs)) continue;
      preparing_ = service_->call(
          [streams = streams_, device = device, needs] { streams->prepare(device, needs); });
      return false;
    }
    for (const auto& entry : by_device_) {
      Stream& stream = *streams_->find(entry.first, Stream::Needs::kNothing);
      stream.queue(fence, [&] { stream.move(entry.second, direction_, packed_on_host_); });
    }
    return true;
  }

  const std::shared_ptr<Streams> streams_;
  const ServicePtr service_;
  const Direction direction_;
  const bool packed_on_host_;
  std::map<int, std::vector<StagedPiece>> by_device_;
  RequestPtr preparing_;
};

class StreamCopier final : public GpuCopier {
 public:
  explicit StreamCopier(ServicePtr service)
      : service_(std::move(service)),
        streams_(destroyed_on(service_, std::make_shared<Streams>())) {}

  void prepare(int device) override { streams_->prepare(device, Stream::Needs::kKernel); }

  RequestPtr copy(std::vector<StagedPiece> pieces, Direction direction,
                  int buffer_device) override {
    return std::make_shared<StagingRequest>(streams_, service_, pieces, direction, buffer_device);
  }

 private:
  const ServicePtr service_;
  const std::shared_ptr<Streams> streams_;
};

class DriverGpus final : public Gpus {
 public:
  std::vector<int32_t> in_use() override { return devices_in_use(); }

  Allocation allocation_at(uintptr_t address) override {
    const Buffer buffer = buffer_at(address);
    return {buffer.id, buffer.start, buffer.size, buffer.has_ipc_handle};
  }

  std::unique_ptr<GpuCopier> make_copier(ServicePtr service) override {
    return std::make_unique<StreamCopier>(std::move(service));
  }

  Memory allocate(int device, size_t size) override {
    auto memory = std::make_shared<Owned<Address>>(cuda::allocate(Context::of(device), size));
    return {memory->get(), memory};
  }

  std::shared_ptr<void> pin(int device, uintptr_t address, size_t size) override {
    if (pinned_by(address, size) != kHost) return nullptr;  // the transport has pinned it
    auto make = [&](void** memory) {
      TX_CUDA(cuMemHostRegister_v2, *memory = reinterpret_cast<void*>(address), size, kPortablePin);
    };
    return std::make_shared<Owned<void*>>(Context::of(device), make, &Api::cuMemHostUnregister);
  }

  void with_context(int device, const std::function<void()>& work) override {
    const ContextPtr context = Context::of(device);
    Context::Scope scope(*context);
    relax_capture_mode();
    work();
  }
};

}  // namespace

Gpus& gpus() {
  static Gpus& instance = *std::make_unique<DriverGpus>().release();  // threads may outlast main
  return instance;
}

}  // namespace tx::cuda
