#include "transport/ucx/transport.h"

#ifdef TX_HAS_UCX

#include <poll.h>
#include <ucp/api/ucp.h>

#include <climits>

#include "base/shared_library.h"
#include "transport/common/cuda/context.h"
#include "transport/common/ucx_log.h"

namespace tx::ucx {
namespace {

constexpr unsigned kOldestMinor = 13;         // every field and flag used here is in UCX 1.13
constexpr unsigned kOldestMinorForGpus = 19;  // earlier ones need a context on every thread
constexpr int kLongestSleepMs = 1000;
constexpr Duration kLongestPause = 25ms;  // short, since no event interrupts this sleep
constexpr int kClosingSteps = 32;
constexpr unsigned kPushMessageId = 0;

struct Api {
  explicit Api(const std::string& path)
      : library(path, concat("UCX 1.", kOldestMinor, " or later")) {}

  void check(const char* call, ucs_status_t status) const {
    if (status == UCS_OK) return;
    std::string log = take_log();
    throw Error(ErrorCode::kOther, call, ": ", ucs_status_string(status),
                log.empty() ? "" : " (" + log + ")");
  }

  const SharedLibrary library;

#define TX_IMPORT(name) decltype(&::name) const name = library.find<decltype(&::name)>(#name)
  TX_IMPORT(ucp_am_send_nbx);
  TX_IMPORT(ucp_cleanup);
  TX_IMPORT(ucp_config_modify);
  TX_IMPORT(ucp_config_read);
  TX_IMPORT(ucp_config_release);
  TX_IMPORT(ucp_context_query);
  TX_IMPORT(ucp_ep_close_nbx);
  TX_IMPORT(ucp_ep_create);
  TX_IMPORT(ucp_ep_rkey_unpack);
  TX_IMPORT(ucp_get_nbx);
  TX_IMPORT(ucp_get_version);
  TX_IMPORT(ucp_init_version);
  TX_IMPORT(ucp_mem_map);
  TX_IMPORT(ucp_mem_unmap);
  TX_IMPORT(ucp_request_check_status);
  TX_IMPORT(ucp_request_free);
  TX_IMPORT(ucp_rkey_buffer_release);
  TX_IMPORT(ucp_rkey_destroy);
  TX_IMPORT(ucp_rkey_pack);
  TX_IMPORT(ucp_worker_arm);
  TX_IMPORT(ucp_worker_create);
  TX_IMPORT(ucp_worker_destroy);
  TX_IMPORT(ucp_worker_get_address);
  TX_IMPORT(ucp_worker_get_efd);
  TX_IMPORT(ucp_worker_progress);
  TX_IMPORT(ucp_worker_release_address);
  TX_IMPORT(ucp_worker_set_am_recv_handler);
  TX_IMPORT(ucp_worker_signal);
  TX_IMPORT(ucs_status_string);
#undef TX_IMPORT
};

class UcxTransport final : public WorkerTransport {
 public:
  UcxTransport(const std::string& library, const std::map<std::string, std::string>& settings,
               size_t worker_count, uint8_t read_methods);
  ~UcxTransport() override;

  std::unique_ptr<Registration> register_memory(uintptr_t address, size_t size,
                                                int device) override;
  std::unique_ptr<PeerEndpoints> make_peer(std::string_view address) override;

  // Call this after giving a worker new work. The transport's thread sleeps on the events that were
  // armed when it last polled, and would not notice the work.
  void wake_thread(size_t worker) { api.ucp_worker_signal(workers[worker].get()); }

  const Api api;
  std::unique_ptr<ucp_context, void (*)(ucp_context_h)> context{nullptr, api.ucp_cleanup};
  std::vector<std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)>> workers;

 private:
  void start_context(const std::map<std::string, std::string>& settings);
  void add_worker();
  void check_reaches_gpus() const;
  // The transport's thread, which completes connections, sends and receives pushes, and serves
  // peers that emulate reads.
  void run_thread();

  unsigned minor_version_ = 0;  // of UCX 1
  std::vector<pollfd> events_;  // for each worker
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};
using UcxTransportPtr = std::shared_ptr<UcxTransport>;

struct Memory final : Registration {
  explicit Memory(UcxTransportPtr transport) : transport(std::move(transport)) {}
  ~Memory() override {
    if (handle) transport->api.ucp_mem_unmap(transport->context.get(), handle);
  }

  const UcxTransportPtr transport;
  ucp_mem_h handle = nullptr;
};

struct Key final : RemoteKey {
  explicit Key(UcxTransportPtr transport) : transport(std::move(transport)) {}
  ~Key() override {
    for (size_t worker = 0; worker < handles.size(); ++worker) {
      std::lock_guard lock(transport->locks[worker]);
      transport->api.ucp_rkey_destroy(handles[worker]);
    }
  }

  const UcxTransportPtr transport;
  std::vector<ucp_rkey_h> handles;  // for each worker
};

class Gets final : public PostedReads {
 public:
  Gets(const Api& api, ucp_worker_h worker) : api_(api), worker_(worker) {}

  void post(ucp_ep_h endpoint, size_t worker, std::span<const Read> reads) {
    requests_.reserve(reads.size());
    ucp_request_param_t params{};
    params.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH;
    for (const Read& read : reads) {
      params.memh = static_cast<const Memory*>(read.local)->handle;
      void* request =
          api_.ucp_get_nbx(endpoint, reinterpret_cast<void*>(read.to), read.size, read.from,
                           static_cast<const Key*>(read.remote)->handles[worker], &params);
      if (UCS_PTR_IS_ERR(request)) return void(failure_ = UCS_PTR_STATUS(request));
      if (request) requests_.push_back(request);
    }
  }

  bool test() override {
    while (ended_ < requests_.size()) {
      const ucs_status_t status = api_.ucp_request_check_status(requests_[ended_]);
      if (status == UCS_INPROGRESS) {
        if (api_.ucp_worker_progress(worker_) == 0) return false;
        continue;
      }
      if (failure_ == UCS_OK) failure_ = status;
      api_.ucp_request_free(requests_[ended_++]);
    }
    api_.check("ucp_get_nbx", failure_);
    return true;
  }

 private:
  const Api& api_;
  const ucp_worker_h worker_;
  std::vector<void*> requests_;
  size_t ended_ = 0;
  ucs_status_t failure_ = UCS_OK;
};

class UcxEndpoints final : public PeerEndpoints {
 public:
  UcxEndpoints(UcxTransportPtr transport, std::string_view address)
      : transport_(std::move(transport)),
        address_(address),
        endpoints_(transport_->workers.size()) {}
  ~UcxEndpoints() override { close(); }

  std::unique_ptr<RemoteKey> attach(std::string_view bytes) override {
    auto key = std::make_unique<Key>(transport_);
    key->handles.reserve(endpoints_.size());
    for (size_t worker = 0; worker < endpoints_.size(); ++worker) {
      std::lock_guard lock(transport_->locks[worker]);
      ucp_rkey_h handle;
      api_.check("ucp_ep_rkey_unpack",
                 api_.ucp_ep_rkey_unpack(endpoint(worker), bytes.data(), &handle));
      key->handles.push_back(handle);
    }
    return key;
  }

  std::unique_ptr<PostedReads> post(size_t worker, std::span<const Read> reads) override {
    auto gets = std::make_unique<Gets>(api_, transport_->workers[worker].get());
    gets->post(endpoint(worker), worker, reads);
    return gets;
  }

  void push(const PushHeader& header, Span bytes) override {
    struct PushMessage {
      void (*free_request)(void*);
      PushHeader header;
      std::string bytes;
    };
    auto message = std::make_unique<PushMessage>(PushMessage{
        api_.ucp_request_free, header, {reinterpret_cast<const char*>(bytes.address), bytes.size}});
    ucp_request_param_t params{};
    params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE |
                          UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    params.flags = UCP_AM_SEND_FLAG_EAGER;
    params.memory_type = UCS_MEMORY_TYPE_HOST;
    params.user_data = message.get();
    params.cb.send = [](void* request, ucs_status_t, void* sent) {
      std::unique_ptr<PushMessage>(static_cast<PushMessage*>(sent))->free_request(request);
    };
    std::lock_guard lock(transport_->locks[0]);
    const ucp_ep_h to = endpoint(0);
    endpoints_[0].has_pushed = true;
    void* request = api_.ucp_am_send_nbx(to, kPushMessageId, &message->header, sizeof header,
                                         message->bytes.data(), bytes.size, &params);
    if (UCS_PTR_IS_ERR(request)) api_.check("ucp_am_send_nbx", UCS_PTR_STATUS(request));
    if (request) message.release();  // the callback frees it
    transport_->wake_thread(0);
  }

  void close() override {
    for (size_t worker = 0; worker < endpoints_.size(); ++worker) {
      std::lock_guard lock(transport_->locks[worker]);
      auto& [handle, failure, has_pushed] = endpoints_[worker];
      if (handle) {
        ucp_request_param_t params{};
        params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
        // A healthy endpoint that has pushed is flushed. After a forced close with bytes unsent,
        // UCX's TCP transport uses freed memory once the peer closes too.
        params.flags = has_pushed && failure == UCS_OK ? 0 : UCP_EP_CLOSE_FLAG_FORCE;
        void* request = api_.ucp_ep_close_nbx(std::exchange(handle, nullptr), &params);
        if (UCS_PTR_IS_PTR(request)) api_.ucp_request_free(request);
        transport_->wake_thread(worker);
      }
      if (failure == UCS_OK) failure = UCS_ERR_CANCELED;
    }
  }

 private:
  struct Endpoint {
    ucp_ep_h handle = nullptr;
    ucs_status_t failure = UCS_OK;
    bool has_pushed = false;
  };

  // Connects on first use.
  ucp_ep_h endpoint(size_t worker) {
    Endpoint& endpoint = endpoints_[worker];
    api_.check("the connection", endpoint.failure);
    if (endpoint.handle) return endpoint.handle;
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = reinterpret_cast<const ucp_address_t*>(address_.data());
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;  // without it, a dead peer aborts the process
    params.err_handler.arg = &endpoint.failure;
    params.err_handler.cb = [](void* failure, ucp_ep_h, ucs_status_t status) {
      *static_cast<ucs_status_t*>(failure) = status;
    };
    api_.check("ucp_ep_create",
               api_.ucp_ep_create(transport_->workers[worker].get(), &params, &endpoint.handle));
    transport_->wake_thread(worker);
    return endpoint.handle;
  }

  const UcxTransportPtr transport_;
  const Api& api_ = transport_->api;
  const std::string address_;
  std::vector<Endpoint> endpoints_;  // for each worker
};

UcxTransport::UcxTransport(const std::string& library,
                           const std::map<std::string, std::string>& settings, size_t worker_count,
                           uint8_t read_methods)
    : WorkerTransport(worker_count, read_methods), api(library) {
  unsigned major, release;
  api.ucp_get_version(&major, &minor_version_, &release);
  if (major > 1) minor_version_ = UINT_MAX;
  if (minor_version_ < kOldestMinor) {
    throw Error(ErrorCode::kOther, "it is UCX 1.", minor_version_, "; install 1.", kOldestMinor,
                " or later");
  }
  start_context(settings);
  while (workers.size() < worker_count) add_worker();

  ucp_address_t* address;
  size_t size;
  api.check("ucp_worker_get_address",
            api.ucp_worker_get_address(workers[0].get(), &address, &size));
  address_.assign(reinterpret_cast<const char*>(address), size);
  api.ucp_worker_release_address(workers[0].get(), address);

  ucp_am_handler_param_t params{};
  params.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG;
  params.id = kPushMessageId;
  params.arg = this;
  params.cb = [](void* self, const void* raw_header, size_t header_size, void* bytes, size_t size,
                 const ucp_am_recv_param_t* how) {
    PushHeader header;
    if (header_size != sizeof header || (how->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
      return UCS_OK;
    std::memcpy(&header, raw_header, sizeof header);
    static_cast<UcxTransport*>(self)->deliver(header, {static_cast<const char*>(bytes), size});
    return UCS_OK;
  };
  api.check("ucp_worker_set_am_recv_handler",
            api.ucp_worker_set_am_recv_handler(workers[0].get(), &params));
  thread_ = start_thread("tx-ucx", [this] { run_thread(); });
}

UcxTransport::~UcxTransport() {
  const LogCapture capture;
  stopping_ = true;
  wake_thread(0);
  thread_.join();
  // An endpoint that was closed during a read needs a few more progress calls to be released, and
  // UCX aborts if the worker is destroyed first. Those calls need no peer, but UCX does not report
  // when they are done, so their number is fixed.
  for (int step = 0; step < kClosingSteps; ++step) {
    for (const auto& worker : workers) api.ucp_worker_progress(worker.get());
  }
  workers.clear();
  context.reset();
}

void UcxTransport::start_context(const std::map<std::string, std::string>& settings) {
  ucp_config_t* config;
  api.check("ucp_config_read", api.ucp_config_read(nullptr, nullptr, &config));
  std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> owner(config, api.ucp_config_release);
  for (const auto& [name, value] : settings)
    api.ucp_config_modify(config, name.c_str(), value.c_str());
  take_log();  // discard the warnings about unknown settings
  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
  params.features = UCP_FEATURE_RMA | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  params.mt_workers_shared = 1;
  ucp_context_h made;
  api.check("ucp_init", api.ucp_init_version(1, kOldestMinor, &params, config, &made));
  context.reset(made);
}

void UcxTransport::add_worker() {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker;
  api.check("ucp_worker_create", api.ucp_worker_create(context.get(), &params, &worker));
  workers.emplace_back(worker, api.ucp_worker_destroy);
  api.check("ucp_worker_get_efd",
            api.ucp_worker_get_efd(worker, &events_.emplace_back(pollfd{-1, POLLIN, 0}).fd));
}

void UcxTransport::run_thread() {
  const LogCapture capture;
  for (Time woken = Clock::now(); !stopping_;) {
    // UCX allocates GPU memory for a peer's endpoint, which would break a graph capture.
    if (cuda::started()) error_of(cuda::relax_capture_mode);
    bool worked = false, busy = false;
    for (size_t worker = 0; worker < workers.size(); ++worker) {
      while (locks[worker].has_waiters()) std::this_thread::yield();
      std::lock_guard lock(locks[worker]);
      worked |= api.ucp_worker_progress(workers[worker].get()) > 0;
      busy |= !worked && api.ucp_worker_arm(workers[worker].get()) == UCS_ERR_BUSY;
    }
    if (!worked && (busy || ::poll(events_.data(), events_.size(), 0) > 0)) {
      // While a peer is stopped, UCX's TCP may keep signalling an event that it does not handle.
      std::this_thread::sleep_for(std::min(backoff_after(Clock::now() - woken), kLongestPause));
      continue;
    }
    if (!worked && !stopping_) ::poll(events_.data(), events_.size(), kLongestSleepMs);
    woken = Clock::now();
  }
}

void UcxTransport::check_reaches_gpus() const {
  if (minor_version_ < kOldestMinorForGpus) {
    throw Error(ErrorCode::kOther, "GPU memory needs UCX 1.", kOldestMinorForGpus, " or later");
  }
  // A UCX without CUDA support would register the range anyway, and later read it as host memory.
  ucp_context_attr_t abilities{};
  abilities.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
  api.check("ucp_context_query", api.ucp_context_query(context.get(), &abilities));
  if (!(abilities.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA))) {
    throw Error(ErrorCode::kOther, "this UCX has no CUDA support");
  }
}

std::unique_ptr<Registration> UcxTransport::register_memory(uintptr_t address, size_t size,
                                                            int device) {
  const LogCapture capture;
  if (device != kHost) check_reaches_gpus();
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  params.address = reinterpret_cast<void*>(address);
  params.length = size;
  params.memory_type = device == kHost ? UCS_MEMORY_TYPE_HOST : UCS_MEMORY_TYPE_CUDA;
  auto memory =
      std::make_unique<Memory>(std::static_pointer_cast<UcxTransport>(shared_from_this()));
  ucp_mem_h handle;
  api.check("ucp_mem_map", api.ucp_mem_map(context.get(), &params, &handle));
  memory->handle = handle;

  void* packed;
  size_t packed_size;
  api.check("ucp_rkey_pack", api.ucp_rkey_pack(context.get(), handle, &packed, &packed_size));
  std::unique_ptr<void, void (*)(void*)> owner(packed, api.ucp_rkey_buffer_release);
  memory->key.assign(static_cast<const char*>(packed), packed_size);
  return memory;
}

std::unique_ptr<PeerEndpoints> UcxTransport::make_peer(std::string_view address) {
  return std::make_unique<UcxEndpoints>(std::static_pointer_cast<UcxTransport>(shared_from_this()),
                                        address);
}

}  // namespace

TransportPtr start(const std::string& library, const std::map<std::string, std::string>& settings,
                   size_t workers, uint8_t read_methods) {
  const LogCapture capture;
  return std::make_shared<UcxTransport>(library, settings, workers, read_methods);
}

}  // namespace tx::ucx

#endif
