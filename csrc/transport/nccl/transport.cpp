#include "transport/nccl/transport.h"

#include <future>
#include <thread>

#include "base/shared_library.h"
#include "transport/common/cuda/context.h"
#include "transport/common/cuda/launch_lock.h"

namespace tx::nccl {
namespace {

using cuda::Context;
using cuda::LaunchLock;

// How long the transport's destructor waits for its communicators to be aborted. It waits because
// the process may be about to exit.
constexpr Duration kAbortTimeout = 5s;

enum class Role { kSender, kReceiver };  // the values are the ranks

// Used only on the communicator's own thread, except that any thread may set `aborting`.
class Communicator {
 public:
  Communicator(const Library& library, int device, Role role, bool launches_first)
      : library_(library),
        role_(role),
        launches_first_(launches_first),
        stream_(cuda::make_stream(Context::of(device))) {}
  ~Communicator() { abort(); }

  void join(const UniqueId& id) {
    Context::Scope scope(*stream_.context());
    cuda::relax_capture_mode();
    Config config;
    failure_ = error_of([&] {
      library_.check("ncclCommInitRankConfig",
                     api_.ncclCommInitRankConfig(&handle_, 2, id, int(role_), &config));
      wait_until([] { return true; });
    });
  }

  void run(const std::vector<Span>& spans, Request& launched, Request& ended) {
    Context::Scope scope(*stream_.context());
    if (!failure_) failure_ = error_of([&] { move(spans, launched); });
    if (failure_) abort();
    launched.finish(failure_);
    ended.finish(failure_);
  }

  // NCCL's abort waits for the kernels of every other communicator too.
  void abort() {
    if (!failure_) failure_ = aborted();
    if (!handle_) return;
    Context::Scope scope(*stream_.context());
    api_.ncclCommAbort(std::exchange(handle_, nullptr));
    cuda::api().cuStreamSynchronize(stream_.get());
  }

  std::atomic<bool> aborting = false;

 private:
  static Error aborted() { return Error(ErrorCode::kOther, "the communicator was aborted"); }

  void move(const std::vector<Span>& spans, Request& launched) {
    if (aborting) throw aborted();
    std::optional<LaunchLock> lock;
    if (launches_first_) {
      lock.emplace(/*exclusive=*/!connected_);
      wait_until([&] { return lock->try_lock(); });
    }
    post(spans);
    // The first batch connects the ranks, so NCCL does not launch it until the peer has posted its
    // half. It therefore counts as launched once it is posted.
    if (!std::exchange(connected_, true)) launched.finish();
    wait_until([] { return true; });
    launched.finish();
    cuda::EventFence fence;
    fence.add(stream_.context(), stream_.get());
    wait_until([&] { return fence.passed(); });
  }

  void post(const std::vector<Span>& spans) {
    const bool sends = role_ == Role::kSender;
    library_.check("ncclGroupStart", api_.ncclGroupStart());
    Result failure = kSuccess;
    for (auto [address, size] : spans) {
      void* memory = reinterpret_cast<void*>(address);
      const Result result = sends ? api_.ncclSend(memory, size, kBytes, 1, handle_, stream_.get())
                                  : api_.ncclRecv(memory, size, kBytes, 0, handle_, stream_.get());
      if (result != kSuccess && result != kInProgress) {
        failure = result;
        break;
      }
    }
    const Result ended = api_.ncclGroupEnd();
    library_.check(sends ? "ncclSend" : "ncclRecv", failure);
    library_.check("ncclGroupEnd", ended);
  }

  // Waits until `condition` holds and NCCL is ready for another call. A kernel that fails also
  // ends, and leaves its error in the communicator, so the error is checked after the condition.
  template <class Condition>
  void wait_until(Condition condition) {
    for (const Time began = Clock::now();;) {
      const bool satisfied = condition();
      Result state;
      library_.check("ncclCommGetAsyncError", api_.ncclCommGetAsyncError(handle_, &state));
      library_.check("NCCL", state);
      if (satisfied && state == kSuccess) return;
      if (aborting) throw aborted();
      const Duration pause = backoff_after(Clock::now() - began);
      pause == 0s ? std::this_thread::yield() : std::this_thread::sleep_for(pause);
    }
  }

  const Library library_;
  const Api& api_ = library_.api;
  const Role role_;
  const bool launches_first_;
  const cuda::Owned<cuda::Handle> stream_;
  Handle handle_ = nullptr;
  bool connected_ = false;
  std::optional<Error> failure_;
};

class NcclConnection final : public Connection {
 public:
  NcclConnection(std::shared_ptr<Communicator> communicator, const UniqueId& id)
      : communicator_(destroyed_on(thread_, communicator)) {
    address = bytes_of(id);
    host_access = Access::kNone;
    gpu_access = Access::kDirect;
    mode = Mode::kMatchedPush;
    batch_size = kGpuBatchSize;
    thread_->post([communicator, id] { communicator->join(id); });
  }

  PostedPush receive(uint64_t, std::vector<Span> spans) override { return post(std::move(spans)); }
  PostedPush send(uint64_t, std::vector<Span> spans, std::string) override {
    return post(std::move(spans));
  }

  void disconnect() override {
    communicator_->aborting = true;
    thread_->post([communicator = communicator_] { communicator->abort(); });
  }

 private:
  PostedPush post(std::vector<Span> spans) {
    const PostedPush transfer{std::make_shared<Request>(), std::make_shared<Request>()};
    thread_->post([communicator = communicator_, spans = std::move(spans), transfer] {
      communicator->run(spans, *transfer.launched, *transfer.ended);
    });
    return transfer;
  }

  const ServicePtr thread_ = Service::start("tx-nccl");
  const std::shared_ptr<Communicator> communicator_;
};

class NcclTransport final : public Transport {
 public:
  NcclTransport(const Library& library, int ordinal)
      : Transport(Service::start("tx-service")), library_(library) {
    bounce_device = ordinal;
    bounce_size = kGpuBounceSize;
    device_name = cuda::devices().at(ordinal).uuid;
  }
  ~NcclTransport() override {
    const Time deadline = Clock::now() + kAbortTimeout;
    for (const std::future<void>& end : communicators_destroyed_) end.wait_until(deadline);
  }

  std::unique_ptr<Connection> accept(const Peering& peer) override {
    const cuda::ContextPtr context = Context::of(bounce_device);
    Context::Scope scope(*context);  // or NCCL might make one on device 0
    UniqueId id;
    library_.check("ncclGetUniqueId", library_.api.ncclGetUniqueId(&id));
    return make_connection(peer, Role::kSender, id);
  }

  std::unique_ptr<Connection> connect(const Peering& peer, std::string_view address) override {
    return make_connection(peer, Role::kReceiver, Reader(address).get<UniqueId>());
  }

 private:
  std::unique_ptr<Connection> make_connection(const Peering& peer, Role role, const UniqueId& id) {
    std::erase_if(communicators_destroyed_,
                  [](auto& end) { return end.wait_for(0s) == std::future_status::ready; });
    auto ended = std::make_shared<std::promise<void>>();
    communicators_destroyed_.push_back(ended->get_future());
    auto drop = [ended](Communicator* communicator) {
      std::default_delete<Communicator>()(communicator);
      ended->set_value();
    };
    auto communicator =
        std::make_unique<Communicator>(library_, bounce_device, role, peer.launches_first);
    return std::make_unique<NcclConnection>(
        std::shared_ptr<Communicator>(communicator.release(), drop), id);
  }

  const Library library_;
  std::vector<std::future<void>> communicators_destroyed_;  // one for each communicator
};

}  // namespace

Library::Library(const std::string& path) {
  const SharedLibrary library(path, "NCCL 2.14 or later");
#define TX_IMPORT(name, ...) api.name = library.find<decltype(api.name)>(#name);
  TX_NCCL_CALLS(TX_IMPORT)
#undef TX_IMPORT
  if (api.ncclGetVersion(&version) || version < kOldestVersion) {
    throw Error(ErrorCode::kBackendUnavailable, path, " is older than NCCL 2.14");
  }
}

void Library::check(const char* call, Result result) const {
  if (result == kSuccess || result == kInProgress) return;
  const char* detail = api.ncclGetLastError(nullptr);
  throw Error(ErrorCode::kOther, call, ": ", api.ncclGetErrorString(result),
              detail && *detail ? concat(" (", detail, ")") : "");
}

TransportPtr start(const Library& library, int device) {
  return std::make_shared<NcclTransport>(library, device);
}

}  // namespace tx::nccl
