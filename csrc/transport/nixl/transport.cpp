#include "transport/nixl/transport.h"

#include <algorithm>
#include <list>
#include <set>

#include "base/secret.h"
#include "base/shared_library.h"
#include "transport/common/ucx_log.h"

namespace tx::nixl {
namespace {

using ucx::PushHeader;
using Owned = std::unique_ptr<void, Status (*)(Handle)>;

constexpr size_t kNameSize = 16;
// NIXL can drop a peer's keys only all at once, along with the connection. That is done when this
// many are loaded.
constexpr size_t kMostKeys = 1 << 17;
// Creating a transfer request takes a fifth as long as reading 128 KiB, so recent requests are
// cached and posted again. A request with many descriptors is not cached, since its cost is small
// next to its reads.
constexpr size_t kMostIdleRequests = 32, kMostKeptDescriptors = 16;

void check(const char* doing, Status status) {
  if (status == kSuccess || status == kInProgress) return;
  const std::string log = ucx::take_log();
  throw Error(ErrorCode::kOther, doing, ": ",
              !log.empty() ? log
              : status == kNotFound
                  ? "the plug-in, the peer or its memory is unknown to it"
                  : "NIXL gives the cause only in its log, which NIXL_LOG_LEVEL=WARN shows");
}

template <class Make>
Owned make(const char* doing, Status (*destroy)(Handle), Make create) {
  Handle handle = nullptr;
  check(doing, create(&handle));
  return {handle, destroy};
}

template <class Get>
std::string metadata(Get get) {
  void* bytes;
  size_t size;
  check("describing an agent", get(&bytes, &size));
  const std::unique_ptr<void, void (*)(void*)> owner(bytes, std::free);
  return {static_cast<const char*>(bytes), size};
}

Owned make_agent(const Api& api, const std::string& name) {
  const AgentConfig config;
  return make("starting an agent", api.destroy_agent, [&](Handle* agent) {
    return api.create_configured_agent(name.c_str(), &config, agent);
  });
}

std::string random_name() {
  std::string name;
  for (uint64_t bits = random_secret()[0]; name.size() < kNameSize; bits >>= 4)
    name += 'a' + (bits & 15);
  return name;
}

// Identifies a registration. Its unique `number` is given to NIXL as the device id, which only some
// plug-ins interpret, and only for GPUs. NIXL looks ranges up by device id, so a stale key never
// matches an address that has been reused. `kind` is kHostMemory or kGpuMemory.
struct Range {
  uint64_t number, kind;
};

// The numbers of ranges are never reused, so equal descriptors are of the same registrations.
struct ReadDescriptor {
  uint64_t local_range, to, remote_range, from, size;

  bool operator==(const ReadDescriptor&) const = default;
};

struct XferRequest {
  std::vector<ReadDescriptor> descriptors;  // empty if the request is not to be cached
  Handle handle = nullptr;
};

// A local agent's state for one remote agent. NIXL has one connection to each remote agent, which
// all the NixlEndpoints for that agent (`users`) share.
struct RemoteAgent {
  size_t users = 0, requests = 0;
  bool connected = false, has_failed = false;
  std::set<uint64_t> loaded = {};    // the numbers of the ranges whose keys are loaded
  std::list<XferRequest> idle = {};  // cached requests, the most recent first
};

// Used under its worker's lock.
struct Agent {
  void release_last(const Api& api, std::list<XferRequest>& requests) {
    api.release_xfer_req(handle.get(), requests.back().handle);
    api.destroy_xfer_req(requests.back().handle);
    requests.pop_back();
  }

  // Disconnects from a remote agent that has no users, has failed, or has too many keys loaded. It
  // does nothing while requests are in flight: disconnecting would end them but not their writes.
  void disconnect_if_needed(const Api& api, const std::string& peer) {
    RemoteAgent& remote = remotes.at(peer);
    if (remote.requests || (remote.users && !remote.has_failed && remote.loaded.size() < kMostKeys))
      return;
    while (!remote.idle.empty()) release_last(api, remote.idle);
    if (remote.connected) api.invalidate_remote_md(handle.get(), peer.c_str());
    remote = {.users = remote.users};
    if (remote.users == 0) remotes.erase(peer);
  }

  std::string name;
  Owned handle;
  std::map<std::string, RemoteAgent> remotes = {};
};

class NixlTransport final : public ucx::WorkerTransport {
 public:
  NixlTransport(const Library& library, const std::string& plugin,
                const std::map<std::string, std::string>& parameters, size_t workers,
                uint8_t read_methods)
      : WorkerTransport(workers, read_methods), api(library.api), plugin_(plugin) {
    const std::string doing = "starting its plug-in " + plugin;
    const Owned list = make(doing.c_str(), api.destroy_params, api.create_params);
    for (const auto& [key, value] : parameters)
      api.params_add(list.get(), key.c_str(), value.c_str());
    while (agents.size() < workers) {
      const std::string name = random_name();
      const Handle agent = agents.emplace_back(Agent{name, make_agent(api, name)}).handle.get();
      make(doing.c_str(), api.destroy_backend, [&](Handle* backend) {
        return api.create_backend(agent, plugin.c_str(), list.get(), backend);
      });
    }
    address_ = agents[0].name + metadata([&](void** bytes, size_t* size) {
                 return api.get_local_md(agents[0].handle.get(), bytes, size);
               });
    polls_for_pushes_ = true;
  }

  std::unique_ptr<Registration> register_memory(uintptr_t address, size_t size,
                                                int device) override;
  std::unique_ptr<ucx::PeerEndpoints> make_peer(std::string_view address) override;
  bool collect_pushes() override;

  // Runs a call that may be slow on each agent.
  void on_each_agent(const std::function<void(Agent&)>& call) {
    busy = rdma_devices > 0;
    const std::optional<Error> error = error_of([&] {
      for (size_t worker = 0; worker < agents.size(); ++worker) {
        std::lock_guard lock(locks[worker]);
        call(agents[worker]);
      }
    });
    busy = false;
    if (error) throw *error;
  }

  const Api api;
  std::vector<Agent> agents;

 private:
  const std::string plugin_;
  uint64_t last_number_ = 0;
};
using TransportRef = std::shared_ptr<NixlTransport>;

struct NixlRegistration final : Registration {
  NixlRegistration(TransportRef transport, Range range, Owned list)
      : transport(std::move(transport)), range(range), list(std::move(list)) {}
  ~NixlRegistration() override {
    transport->on_each_agent([this](Agent& agent) {
      if (agents == 0) return;
      transport->api.deregister_mem(agent.handle.get(), list.get(), nullptr);
      --agents;
    });
  }

  const TransportRef transport;
  const Range range;
  const Owned list;
  size_t agents = 0;  // how many agents have registered it
};

struct NixlKey final : RemoteKey {
  Range range;
  std::string metadata;
};

class NixlReads final : public ucx::PostedReads {
 public:
  NixlReads(const Api& api, Agent& agent, const std::string& peer)
      : api_(api), agent_(agent), peer_(peer), remote_(agent.remotes.at(peer)) {
    ++remote_.requests;
  }
  ~NixlReads() override {
    --remote_.requests;
    remote_.has_failed |= bool(failure);
    agent_.disconnect_if_needed(api_, peer_);
  }

  // A request has one kind of memory on each side.
  void post(std::span<const Read> reads) {
    while (!reads.empty()) {
      const auto end = std::ranges::find_if(reads, [&](const Read& read) {
        return local(read).kind != local(reads[0]).kind ||
               remote(read).kind != remote(reads[0]).kind;
      });
      add_request({reads.begin(), end});
      reads = {end, reads.end()};
      const Status status =
          api_.post_xfer_req(agent_.handle.get(), requests_.back().handle, nullptr);
      if (status != kInProgress) end_last_request(status);
      check("reading", status);
    }
  }

  bool test() override {
    while (!requests_.empty()) {
      const Status status = api_.get_xfer_status(agent_.handle.get(), requests_.back().handle);
      if (status == kInProgress) return false;
      if (!failure) failure = error_of([&] { check("reading", status); });
      end_last_request(status);
    }
    if (failure) throw *failure;
    return true;
  }

  std::optional<Error> failure;  // to throw once the requests that did start have ended

 private:
  static Range local(const Read& read) {
    return static_cast<const NixlRegistration*>(read.local)->range;
  }
  static Range remote(const Read& read) { return static_cast<const NixlKey*>(read.remote)->range; }
  static ReadDescriptor describe(const Read& read) {
    return {local(read).number, read.to, remote(read).number, read.from, read.size};
  }

  void add_request(std::span<const Read> reads) {
    const auto idle = std::ranges::find_if(remote_.idle, [&](const XferRequest& request) {
      return std::ranges::equal(request.descriptors, reads, {}, {}, describe);
    });
    if (idle != remote_.idle.end() && !remote_.has_failed) {
      return requests_.splice(requests_.end(), remote_.idle, idle);
    }

    constexpr const char* kDoing = "starting a read";
    auto make_list = [&](Range range) {
      return make(kDoing, api_.destroy_xfer_dlist,
                  [&](Handle* list) { return api_.create_xfer_dlist(range.kind, list); });
    };
    const Owned local_list = make_list(local(reads[0])), remote_list = make_list(remote(reads[0]));
    std::list<XferRequest> made(1);
    for (const Read& read : reads) {
      const ReadDescriptor one = describe(read);
      check(kDoing, api_.xfer_dlist_add_desc(local_list.get(), one.to, one.size, one.local_range));
      check(kDoing,
            api_.xfer_dlist_add_desc(remote_list.get(), one.from, one.size, one.remote_range));
      if (reads.size() <= kMostKeptDescriptors) made.back().descriptors.push_back(one);
    }
    check(kDoing,
          api_.create_xfer_req(agent_.handle.get(), kRead, local_list.get(), remote_list.get(),
                               peer_.c_str(), &made.back().handle, nullptr));
    requests_.splice(requests_.end(), made);
  }

  void end_last_request(Status status) {
    if (status != kSuccess || requests_.back().descriptors.empty()) {
      return agent_.release_last(api_, requests_);
    }
    remote_.idle.splice(remote_.idle.begin(), requests_, std::prev(requests_.end()));
    if (remote_.idle.size() > kMostIdleRequests) agent_.release_last(api_, remote_.idle);
  }

  const Api& api_;
  Agent& agent_;
  const std::string& peer_;
  RemoteAgent& remote_;
  std::list<XferRequest> requests_;
};

class NixlEndpoints final : public ucx::PeerEndpoints {
 public:
  NixlEndpoints(TransportRef transport, std::string_view address)
      : transport_(std::move(transport)),
        name_(Reader(address).take(kNameSize)),
        metadata_(address.substr(kNameSize)) {
    transport_->on_each_agent([&](Agent& agent) { ++agent.remotes[name_].users; });
  }
  ~NixlEndpoints() override { close(); }

  std::unique_ptr<RemoteKey> attach(std::string_view bytes) override {
    Reader in(bytes);
    auto key = std::make_unique<NixlKey>();
    key->range = in.get<Range>();
    key->metadata = in.rest();
    transport_->on_each_agent([&](Agent& agent) { load(agent, key.get()); });
    return key;
  }

  std::unique_ptr<ucx::PostedReads> post(size_t worker, std::span<const Read> reads) override {
    Agent& agent = transport_->agents[worker];
    for (const Read& read : reads) load(agent, static_cast<const NixlKey*>(read.remote));
    auto posted = std::make_unique<NixlReads>(transport_->api, agent, name_);
    posted->failure = error_of([&] { posted->post(reads); });
    return posted;
  }

  void push(const PushHeader& header, Span bytes) override {
    std::string message(bytes_of(header));
    message.append(reinterpret_cast<const char*>(bytes.address), bytes.size);
    std::lock_guard lock(transport_->locks[0]);
    Agent& agent = transport_->agents[0];
    load(agent, nullptr);
    check(agent, "pushing",
          transport_->api.gen_notif(agent.handle.get(), name_.c_str(), message.data(),
                                    message.size(), nullptr));
  }

  void close() override {
    if (closed_.exchange(true)) return;
    transport_->on_each_agent([&](Agent& agent) {
      --agent.remotes.at(name_).users;
      agent.disconnect_if_needed(transport_->api, name_);
    });
  }

 private:
  // Connects, and loads the key if there is one. Either may have to be done again after
  // disconnect_if_needed().
  void load(Agent& agent, const NixlKey* key) {
    if (closed_) throw Error(ErrorCode::kOther, "the connection was closed");
    // An agent knows its own memory, and refuses to load its own metadata.
    if (agent.name == name_) return;
    RemoteAgent& remote = agent.remotes.at(name_);
    auto load_metadata = [&](const std::string& bytes) {
      char* name = nullptr;
      const Status status =
          transport_->api.load_remote_md(agent.handle.get(), bytes.data(), bytes.size(), &name);
      std::free(name);
      check(agent, "loading the peer's metadata", status);
    };
    if (!remote.connected) load_metadata(metadata_);
    remote.connected = true;
    if (!key || remote.loaded.contains(key->range.number)) return;
    load_metadata(key->metadata);
    remote.loaded.insert(key->range.number);
  }

  void check(Agent& agent, const char* doing, Status status) {
    if (status == kSuccess || status == kInProgress) return;
    agent.remotes.at(name_).has_failed = true;
    agent.disconnect_if_needed(transport_->api, name_);
    nixl::check(doing, status);
  }

  const TransportRef transport_;
  const std::string name_, metadata_;
  std::atomic<bool> closed_ = false;
};

std::unique_ptr<Registration> NixlTransport::register_memory(uintptr_t address, size_t size,
                                                             int device) {
  if (device != kHost && plugin_ != "UCX") {
    throw Error(ErrorCode::kOther, "GPU memory is registered only with UCX, not with ", plugin_);
  }
  constexpr const char* kDoing = "registering memory";
  const Range range{++last_number_, uint64_t(device == kHost ? kHostMemory : kGpuMemory)};
  auto registration = std::make_unique<NixlRegistration>(
      std::static_pointer_cast<NixlTransport>(shared_from_this()), range,
      make(kDoing, api.destroy_reg_dlist,
           [&](Handle* list) { return api.create_reg_dlist(range.kind, list); }));
  const Handle list = registration->list.get();
  ucx::take_log();
  check(kDoing, api.reg_dlist_add_desc(list, address, size, range.number, nullptr, 0));
  on_each_agent([&](Agent& agent) {
    check(kDoing, api.register_mem(agent.handle.get(), list, nullptr));
    if (registration->agents++ > 0) return;
    registration->key =
        std::string(bytes_of(range)) + metadata([&](void** bytes, size_t* length) {
          return api.get_local_partial_md(agent.handle.get(), list, bytes, length, nullptr);
        });
  });
  return registration;
}

std::unique_ptr<ucx::PeerEndpoints> NixlTransport::make_peer(std::string_view address) {
  return std::make_unique<NixlEndpoints>(
      std::static_pointer_cast<NixlTransport>(shared_from_this()), address);
}

bool NixlTransport::collect_pushes() {
  const Owned map = make("receiving", api.destroy_notif_map, api.create_notif_map);
  {
    std::lock_guard lock(locks[0]);
    api.get_notifs(agents[0].handle.get(), map.get(), nullptr);
  }
  size_t senders = 0;
  api.notif_map_size(map.get(), &senders);
  for (size_t sender = 0; sender < senders; ++sender) {
    const char* name;
    size_t count = 0;
    if (api.notif_map_get_agent_at(map.get(), sender, &name)) continue;
    api.notif_map_get_notifs_size(map.get(), name, &count);
    for (size_t index = 0; index < count; ++index) {
      const void* bytes;
      size_t size;
      if (api.notif_map_get_notif(map.get(), name, index, &bytes, &size) ||
          size < sizeof(PushHeader))
        continue;
      Reader in({static_cast<const char*>(bytes), size});
      const auto header = in.get<PushHeader>();
      deliver(header, in.rest());
    }
  }
  return senders > 0;
}

}  // namespace

Library::Library(const std::string& path) {
  const SharedLibrary library(path, "the \"nixl\" extra's");
#define TX_IMPORT(name, ...) api.name = library.find<decltype(api.name)>("nixl_capi_" #name);
  TX_NIXL_CALLS(TX_IMPORT)
#undef TX_IMPORT
}

std::vector<std::string> Library::plugins() const {
  const Owned agent = make_agent(api, random_name());
  const Owned list = make("listing its plug-ins", api.destroy_string_list,
                          [&](Handle* out) { return api.get_available_plugins(agent.get(), out); });
  size_t count = 0;
  api.string_list_size(list.get(), &count);
  std::vector<std::string> names;
  for (const char* name;
       names.size() < count && !api.string_list_get(list.get(), names.size(), &name);) {
    names.emplace_back(name);
  }
  return names;
}

TransportPtr start(const Library& library, const std::string& plugin,
                   const std::map<std::string, std::string>& parameters, size_t workers,
                   uint8_t read_methods) {
  const ucx::LogCapture capture;
  return std::make_shared<NixlTransport>(library, plugin, parameters, workers, read_methods);
}

}  // namespace tx::nixl
