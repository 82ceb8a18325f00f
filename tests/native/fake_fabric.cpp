#include "fake_fabric.h"

#include <sys/mman.h>
#include <unistd.h>

#include <utility>

namespace tx::test {
namespace {

using Mode = Connection::Mode;

constexpr size_t kMostCacheEntries = 16;  // so that short runs evict
constexpr uint64_t kSlowStepOdds = 100;   // a slow batch advances on one turn in this many

void* at(uintptr_t address) { return reinterpret_cast<void*>(address); }
Error failure(const char* what) { return Error(ErrorCode::kOther, what); }

}  // namespace

bool is_mapped(const void* address, size_t size) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(address), offset = start % getpagesize();
  return msync(at(start - offset), size + offset, MS_ASYNC) == 0;
}

struct Fabric::Batch final : Request {
  bool is_polled() const override { return polled; }
  bool progress(Copier&) override {
    if (!step) finish(outcome);
    return false;
  }
  void cancel() override { cancelled = true; }

  bool polled = false, slow = false, cancelled = false;
  std::function<Step(Batch&)> step;  // empty once the batch has ended
  size_t next = 0;                   // the index of the next piece to move
  std::optional<Error> outcome;
  RequestPtr launched;
};

// The state that the send and the receive of one pushed batch share.
struct Fabric::Push {
  std::weak_ptr<Batch> receive;
  std::vector<Span> to;
  size_t arrived = 0;  // in pieces
  bool broken = false;
};

class Fabric::FakeRegistration final : public Registration {
 public:
  FakeRegistration(Fabric& fabric, Span span) : number(++fabric.last_number_), fabric_(fabric) {
    key = bytes_of(number);
    fabric_.registrations_.emplace(number, span);
  }
  ~FakeRegistration() override { fabric_.registrations_.erase(number); }

  const uint64_t number;

 private:
  Fabric& fabric_;
};

class Fabric::FakeConnection final : public Connection {
 public:
  // Both ends of a connection get the same address, by which push_of() pairs sends with receives.
  FakeConnection(Fabric& fabric, const Traits& traits, std::string name, bool must_push)
      : fabric_(fabric), polled_(traits.polled), matched_(traits.mode == Mode::kMatchedPush) {
    address = std::move(name);
    host_access = traits.host;
    gpu_access = traits.gpu;
    chunk_size = traits.chunk_size;
    shortest_run = traits.shortest_run;
    mode = must_push ? Mode::kLossyPush : traits.mode;
    batch_size = traits.batch_size;
    batches_in_flight = traits.batches_in_flight;
    can_fall_back_to_push = traits.can_fall_back_to_push;
    may_lose_ = traits.mode == Mode::kLossyPush || traits.can_fall_back_to_push;
    ++fabric_.live_connections_;
  }
  ~FakeConnection() override { --fabric_.live_connections_; }

  std::unique_ptr<RemoteKey> attach(std::string_view key) override {
    fabric_.maybe_fail("the key cannot be attached");
    if (fabric_.random_.one_in(8)) return nullptr;
    return std::make_unique<Key>(fabric_, Reader(key).get<uint64_t>());
  }

  RequestPtr read(std::vector<Read> reads) override {
    fabric_.maybe_fail("the read cannot be posted");
    std::vector<std::pair<uint64_t, uint64_t>> registrations;  // local and remote
    for (const Read& read : reads) {
      check(read.local || host_access == Access::kDirect || gpu_access == Access::kDirect,
            "a target is not registered");
      check(read.remote || mode == Mode::kRead, "a read has no key");
      registrations.emplace_back(
          read.local ? static_cast<const FakeRegistration*>(read.local)->number : 0,
          read.remote ? static_cast<const Key*>(read.remote)->registration : 0);
    }
    return fabric_.post(polled_, [&fabric = fabric_, reads, registrations](Batch& batch) {
      fabric.maybe_fail("the read failed");
      if (batch.next == reads.size()) return Step::kEnded;
      const Read& read = reads[batch.next];
      const auto [local, remote] = registrations[batch.next++];
      check(!local || fabric.covers(local, read.to, read.size),
            "memory lifetime: a target's registration ends under a read");
      if (remote && !fabric.scripted_peer && !fabric.covers(remote, read.from, read.size)) {
        check(fabric.leases_may_expire,
              "memory lifetime: a source's registration ends under a read");
        throw failure("remote access error");
      }
      fabric.copy(read.to, read.from, read.size);
      return Step::kMoved;
    });
  }

  PostedPush receive(uint64_t number, std::vector<Span> spans) override {
    const std::shared_ptr<Push> push = push_of(number);
    push->to = std::move(spans);
    const auto batch = post([&fabric = fabric_, push, matched = matched_](Batch& batch) {
      if (push->arrived == push->to.size()) return Step::kEnded;
      if (push->broken) throw failure("the sender has gone");
      if (batch.cancelled && !matched && push->arrived == 0) throw failure("it was cancelled");
      if (!fabric.scripted_peer) return Step::kWaiting;
      const Span& to = push->to[push->arrived++];
      fabric.copy(to.address, 0, to.size);
      return Step::kMoved;
    });
    push->receive = batch;
    return {batch, batch->launched};
  }

  PostedPush send(uint64_t number, std::vector<Span> spans, std::string) override {
    fabric_.maybe_fail("the push cannot be posted");
    const bool lost = may_lose_ && fabric_.fails();
    auto move = [&fabric = fabric_, spans, lost, matched = matched_](Batch& batch, Push& push) {
      if (batch.next == spans.size()) return Step::kEnded;
      const std::shared_ptr<Batch> receive = push.receive.lock();
      const bool expected = receive && receive->step && !lost && !fabric.scripted_peer;
      if (!expected && matched && !fabric.scripted_peer) return Step::kWaiting;
      fabric.maybe_fail("the push failed");
      const Span& from = spans[batch.next++];
      check(is_mapped(at(from.address), from.size), "memory lifetime: unmapped memory is pushed");
      check(!fabric.scripted_peer || !__asan_region_is_poisoned(at(from.address), from.size),
            "freed memory is pushed");
      if (!expected) return Step::kMoved;
      const Span& to = push.to.at(push.arrived++);
      check(to.size == from.size, "the two ends of a push differ");
      fabric.copy(to.address, from.address, to.size);
      return Step::kMoved;
    };
    // When the send ends, for any reason, `guard` marks a push that has started as broken. A partly
    // filled receive then fails instead of waiting forever.
    const std::shared_ptr<Push> push = push_of(number);
    std::shared_ptr<Push> guard(push.get(), [push](Push*) { push->broken = push->arrived > 0; });
    const auto batch = post([move, guard](Batch& batch) { return move(batch, *guard); });
    return {batch, batch->launched};
  }

  void disconnect() override {
    check(!std::exchange(*disconnected_, true), "a connection is disconnected twice");
  }

 private:
  struct Key final : RemoteKey {
    Key(Fabric& fabric, uint64_t registration) : fabric(fabric), registration(registration) {
      ++fabric.live_keys_;
    }
    ~Key() override { --fabric.live_keys_; }

    Fabric& fabric;
    const uint64_t registration;
  };

  std::shared_ptr<Push> push_of(uint64_t number) {
    std::shared_ptr<Push>& push = fabric_.pushes_[{address, number}];
    return push ? push : push = std::make_shared<Push>();
  }

  // Posts one end of a push, which fails once this end has been disconnected.
  std::shared_ptr<Batch> post(std::function<Step(Batch&)> step) {
    auto batch = fabric_.post(polled_, [step, disconnected = disconnected_](Batch& batch) {
      if (*disconnected) throw failure("the connection has ended");
      if (!batch.launched || batch.launched->done()) return step(batch);
      batch.launched->finish();
      return Step::kMoved;
    });
    if (matched_) batch->launched = std::make_shared<Request>();
    return batch;
  }

  Fabric& fabric_;
  const bool polled_, matched_;
  bool may_lose_;
  const std::shared_ptr<bool> disconnected_ = std::make_shared<bool>();
};

class Fabric::FakeTransport final : public Transport {
 public:
  FakeTransport(Fabric& fabric, ServicePtr service, const std::string& route)
      : Transport(std::move(service)),
        fabric_(fabric),
        is_link_(route == kOverLink),
        traits_(fabric.routes[route]) {
    bounce_size = fabric.bounce_size;
    rdma_devices = traits_.rdma_devices;
    ++fabric_.live_transports;
  }
  ~FakeTransport() override { --fabric_.live_transports; }

  std::unique_ptr<Connection> accept(const Peering&) override {
    fabric_.maybe_fail("it cannot accept");
    return std::make_unique<FakeConnection>(fabric_, traits_, concat(++fabric_.last_number_),
                                            false);
  }

  std::unique_ptr<Connection> connect(const Peering& peer, std::string_view address) override {
    fabric_.maybe_fail("it cannot connect");
    return std::make_unique<FakeConnection>(fabric_, traits_, std::string(address), peer.must_push);
  }

  std::unique_ptr<Registration> register_memory(uintptr_t address, size_t size, int) override {
    if (!is_link_) fabric_.maybe_fail("it cannot register");
    return std::make_unique<FakeRegistration>(fabric_, Span{address, size});
  }

 private:
  Fabric& fabric_;
  const bool is_link_;
  const Traits traits_;
};

class Fabric::FakeCopier final : public GpuCopier {
 public:
  explicit FakeCopier(Fabric& fabric) : fabric_(fabric) {}

  void prepare(int) override {}

  RequestPtr copy(std::vector<StagedPiece> pieces, Direction direction, int) override {
    return fabric_.post(true, [pieces, direction](Batch& batch) {
      if (batch.next == pieces.size()) return Step::kEnded;
      const auto& [region, position, size, packed] = pieces[batch.next++];
      auto* bytes = static_cast<std::byte*>(at(packed));
      if (!region->intact()) return Step::kMoved;
      if (direction == Direction::kUnpack) {
        unpack(bytes, region->view, position, size);
      } else if (__asan_address_is_poisoned(region->view.data)) {
        std::memset(bytes, 'J', size);  // the send was withdrawn while this copy was queued
      } else {
        pack(region->view, position, size, bytes);
      }
      return Step::kMoved;
    });
  }

 private:
  Fabric& fabric_;
};

Fabric::Fabric(Random& random)
    : host_cache([](const tx::Allocation&) { return std::nullopt; }, kMostCacheEntries),
      random_(random) {
  host_cache.set_limit(SIZE_MAX / 2);
}

Fabric::~Fabric() = default;

bool Fabric::step() {
  const size_t count = batches_.size(), first = count ? random_.below(count) : 0;
  for (size_t i = 0; i < count; ++i) {
    const std::shared_ptr<Batch> batch = batches_[(first + i) % count];
    if (slow_odds && batch->slow && !random_.one_in(kSlowStepOdds)) continue;
    Step step = Step::kEnded;
    batch->outcome = error_of([&] { step = batch->step(*batch); });
    if (step == Step::kWaiting) continue;
    if (step == Step::kMoved) return true;
    batch->step = nullptr;
    if (batch->launched) batch->launched->finish(batch->outcome);
    if (!batch->polled) batch->finish(batch->outcome);
    std::erase(batches_, batch);
    return true;
  }
  return false;
}

bool Fabric::is_registered(uintptr_t address) const {
  return std::ranges::any_of(registrations_,
                             [&](const auto& entry) { return covers(entry.first, address, 1); });
}

void Fabric::check_empty() const {
  check(batches_.empty(), "a batch never ends");
  check(counters->bounce_bytes == 0, "a bounce buffer is leaked");
  check(registrations_.empty() && counters->registered_bytes == 0, "a registration is leaked");
  check(live_keys_ == 0, "a remote key is leaked");
  check(live_connections_ == 0, "a connection is leaked");
  check(live_transports == 0, "a transport is leaked");
}

std::shared_ptr<Fabric::Batch> Fabric::post(bool polled, std::function<Step(Batch&)> step) {
  auto batch = std::make_shared<Batch>();
  batch->polled = polled;
  batch->slow = random_.one_in(slow_odds);
  batch->step = std::move(step);
  return batches_.emplace_back(std::move(batch));
}

bool Fabric::fails() { return random_.one_in(failure_odds) && (has_failed = true); }

void Fabric::maybe_fail(const char* what) {
  if (fails()) throw failure(what);
}

void Fabric::copy(uintptr_t to, uintptr_t from, size_t size) {
  if (scripted_peer) {
    if (!scripted_peer(at(to), size)) throw failure("it is too large");
    return;
  }
  check(!__asan_region_is_poisoned(at(to), size),
        "memory lifetime: a target is written after its use");
  if (!is_mapped(at(from), size)) {
    check(leases_may_expire, "memory lifetime: a source is unmapped under a read");
    throw failure("bad address");
  }
  on_source_read(from);
  read_remotely(at(to), at(from), size);
}

bool Fabric::covers(uint64_t registration, uintptr_t address, size_t size) const {
  const auto found = registrations_.find(registration);
  return found != registrations_.end() && found->second.address <= address &&
         address + size <= found->second.address + found->second.size;
}

std::shared_ptr<Platform::Start> FakePlatform::start(const TransportSpec& spec) {
  auto start = std::make_shared<Start>();
  service->post([this, start, spec] {
    if (spec.route != kOverLink && fabric_.fails())
      return start->finish(failure("it cannot start"));
    start->transport = std::make_shared<Fabric::FakeTransport>(fabric_, service, spec.route);
    start->finish();
  });
  return start;
}

std::unique_ptr<GpuCopier> FakePlatform::make_copier(ServicePtr) {
  return std::make_unique<Fabric::FakeCopier>(fabric_);
}

}  // namespace tx::test
