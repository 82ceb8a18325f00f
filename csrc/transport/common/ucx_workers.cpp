#include "transport/common/ucx_workers.h"

#include "base/fd.h"
#include "base/job_request.h"
#include "base/preflight.h"
#include "transport/common/cuda/context.h"
#include "transport/common/ucx_log.h"

namespace tx::ucx {
namespace {

constexpr size_t kMessageSize = 255 * KiB;  // with its headers, one segment of UCX's TCP
// The owner copies a whole batch at once, and keeps the copy until it has been sent.
constexpr size_t kPushedBatchSize = 4 * MiB;
// Without an RDMA device the CPU copies a staged chunk three times (pack, transfer and unpack), so
// the chunk should fit in the cache.
constexpr size_t kCopiedChunkSize = 1 * MiB;

std::atomic<size_t> running = 0;
std::atomic<unsigned> running_generation = 0;

// If UCX lacks the resources for a connection, it only logs that and leaves the peer waiting.
void preflight_connection(size_t workers) {
  require_descriptors("connect with UCX", 4 + 2 * workers);
  require_memory("connect with UCX", 32 * MiB);
}

// UCX's CUDA module allocates GPU memory as it sets up a worker, an endpoint or a protocol, even
// for host memory. That would break a graph capture on any other thread.
void protect_graph_captures() {
  if (cuda::started()) error_of(cuda::relax_capture_mode);
}

using TransportRef = std::shared_ptr<WorkerTransport>;

// Posts each slice of a batch to whichever worker is free. Where the CPU does the copying, a slice
// is complete once it has been posted and tested. Other slices stay in `in_flight_`.
class ReadJob final : public Job {
 public:
  ReadJob(TransportRef transport, std::shared_ptr<PeerEndpoints> peer, std::vector<Read> reads,
          bool by_device)
      : transport_(std::move(transport)), peer_(std::move(peer)), reads_(std::move(reads)) {
    std::vector<size_t> sizes;
    for (const Read& read : reads_) sizes.push_back(read.size);
    plan(sizes, !by_device && transport_->locks.size() > 1);
  }

  // Drops the references early, since a helper thread may keep the job alive a moment longer.
  void drop_connection() {
    peer_.reset();
    transport_.reset();
  }

  bool is_postponed() const { return transport_ && transport_->busy; }

  // Polls the reads that are in flight, and returns true if none is left. The job must have ended.
  bool test_in_flight() {
    std::erase_if(in_flight_, [&](InFlight& one) {
      std::lock_guard lock(transport_->locks[one.worker]);
      return test(one.reads);
    });
    return in_flight_.empty();
  }

  std::optional<Error> error;

 private:
  struct InFlight {
    size_t worker;
    std::unique_ptr<PostedReads> reads;
  };

  int copy(std::span<const Piece> slice) override {
    std::array<Read, kPiecesPerSlice> parts;
    for (size_t i = 0; i < slice.size(); ++i) {
      const Read& whole = reads_[slice[i].item];
      parts[i] = {whole.local, whole.to + slice[i].offset, whole.remote,
                  whole.from + slice[i].offset, slice[i].size};
    }
    size_t worker = 0;
    auto& locks = transport_->locks;
    while (worker < locks.size() && !locks[worker].try_lock()) ++worker;
    if (worker == locks.size()) locks[worker = slice.front().offset / MiB % locks.size()].lock();
    std::lock_guard lock(locks[worker], std::adopt_lock);

    protect_graph_captures();
    std::list<InFlight> posted;
    record_error(error_of([&] {
      const LogCapture capture;
      InFlight& one = posted.emplace_back(InFlight{worker, nullptr});
      one.reads = peer_->post(worker, {parts.data(), slice.size()});
    }));
    const bool ended = posted.empty() || !posted.front().reads || test(posted.front().reads);
    std::lock_guard guard(mutex_);
    if (!ended) in_flight_.splice(in_flight_.end(), posted);
    return error ? EIO : 0;
  }

  bool test(std::unique_ptr<PostedReads>& reads) {
    const LogCapture capture;
    bool ended = true;
    record_error(error_of([&] { ended = reads->test(); }));
    if (ended) reads.reset();
    return ended;
  }

  void record_error(std::optional<Error> failure) {
    if (!failure) return;
    std::lock_guard guard(mutex_);
    if (!error) error = std::move(failure);
  }

  TransportRef transport_;
  std::shared_ptr<PeerEndpoints> peer_;
  const std::vector<Read> reads_;
  std::mutex mutex_;
  std::list<InFlight> in_flight_;
};

class ReadRequest final : public JobRequest {
 public:
  explicit ReadRequest(std::shared_ptr<ReadJob> job) : JobRequest(job), job_(*job) {}

  bool progress(Copier& copier) override {
    return !job_.is_postponed() && JobRequest::progress(copier);
  }

 private:
  bool after_last_slice() override {
    if (!job_.test_in_flight()) return std::exchange(just_posted_, false);
    job_.drop_connection();
    if (job_.error) throw *job_.error;
    return JobRequest::after_last_slice();
  }

  ReadJob& job_;
  bool just_posted_ = true;
};

class PushSend final : public Request {
 public:
  PushSend(std::function<PeerEndpoints&()> peer, uint64_t batch, std::vector<Span> spans)
      : peer_(std::move(peer)), spans_(std::move(spans)), next_{batch, 0, 0} {}

  bool is_polled() const override { return true; }
  void cancel() override { cancelled_ = true; }

  bool progress(Copier&) override {
    protect_graph_captures();
    const LogCapture capture;
    for (size_t sent = 0; sent < kMessageSize && next_.span < spans_.size();) {
      if (cancelled_) throw cancelled("push");
      const auto [address, size] = spans_[next_.span];
      const size_t step = std::min(size - next_.offset, kMessageSize);
      peer_().push(next_, {address + next_.offset, step});
      sent += step;
      if ((next_.offset += step) == size) next_ = {next_.batch, next_.span + 1, 0};
    }
    if (next_.span == spans_.size()) finish();
    return true;
  }

 private:
  const std::function<PeerEndpoints&()> peer_;
  const std::vector<Span> spans_;
  PushHeader next_;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace

// The reader's half of a pushed batch. Its spans are written, and it is finished, under the
// transport's `receives_mutex_`.
class WorkerTransport::PushReceive final : public Request {
 public:
  PushReceive(WorkerTransport& transport, uint64_t batch, std::vector<Span> spans)
      : transport_(transport), batch_(batch), spans_(std::move(spans)) {
    for (const Span& span : spans_) size_ += span.size;
  }

  bool is_polled() const override { return transport_.polls_for_pushes_; }
  bool progress(Copier&) override { return !transport_.busy && transport_.collect_pushes(); }

  void cancel() override {
    std::lock_guard lock(transport_.receives_mutex_);
    finish(cancelled("push"));
    transport_.receives_.erase(batch_);
  }

  // Copies one message to its span. Returns true if the receive is done.
  bool take(const PushHeader& header, std::string_view bytes) {
    if (done()) return true;
    if (header.span >= spans_.size()) return false;
    const auto [address, capacity] = spans_[header.span];
    if (header.offset > capacity || bytes.size() > capacity - header.offset) return false;
    bytes.copy(reinterpret_cast<char*>(address + header.offset), bytes.size());
    if ((moved += bytes.size()) == size_) finish();
    return done();
  }

 private:
  WorkerTransport& transport_;
  const uint64_t batch_;
  const std::vector<Span> spans_;
  size_t size_ = 0;
};

// Only the end that reads or pushes creates PeerEndpoints, and so a UCX endpoint.
class WorkerTransport::WorkerConnection final : public Connection {
 public:
  explicit WorkerConnection(TransportRef transport) : state_(std::make_shared<State>()) {
    address = char(transport->read_methods()) + transport->address_;
    if (transport->device_name.empty()) chunk_size = kCopiedChunkSize;
    // Without RDMA each read is a system call, so it has to be longer to beat gathering.
    shortest_run = transport->device_name.empty() ? 32 * KiB : 4 * KiB;
    state_->transport = std::move(transport);
    state_ = destroyed_on(state_->transport->service, state_);
  }

  void start_reading(uint8_t read_methods, std::string_view owner) {
    by_device_ = read_methods & kDevice;
    if (!(read_methods & ~kCma)) why_gpu_is_staged = "UCX reads a GPU's memory only over RDMA";
    can_fall_back_to_push = true;
    state_->connect(owner);
  }

  void start_receiving() {
    mode = Mode::kLossyPush;
    batch_size = kPushedBatchSize;
    why_gpu_is_staged = "UCX reads a GPU's memory only over RDMA";
  }

  std::unique_ptr<RemoteKey> attach(std::string_view key) override {
    const LogCapture capture;
    return state_->peer->attach(key);
  }

  RequestPtr read(std::vector<Read> reads) override {
    size_t size = 0;
    for (const Read& read : reads) size += read.size;
    auto request = std::make_shared<ReadRequest>(std::make_shared<ReadJob>(
        state_->transport, std::shared_ptr<PeerEndpoints>(state_, state_->peer.get()),
        std::move(reads), by_device_));
    if (by_device_) request->expected = device_time_for(size);
    return request;
  }

  PostedPush receive(uint64_t batch, std::vector<Span> spans) override {
    WorkerTransport& transport = *state_->transport;
    std::lock_guard lock(transport.receives_mutex_);
    return {transport.receives_[batch] =
                std::make_shared<PushReceive>(transport, batch, std::move(spans))};
  }

  PostedPush send(uint64_t batch, std::vector<Span> spans, std::string reader) override {
    auto peer = [state = state_, reader = std::move(reader)]() -> PeerEndpoints& {
      return state->connect(reader);
    };
    return {std::make_shared<PushSend>(std::move(peer), batch, std::move(spans))};
  }

  void disconnect() override {
    const LogCapture capture;
    std::lock_guard lock(state_->mutex);
    state_->closed = true;
    if (state_->peer) state_->peer->close();
  }

 private:
  struct State {
    PeerEndpoints& connect(std::string_view address) {
      std::lock_guard lock(mutex);
      if (closed) throw Error(ErrorCode::kOther, "the connection was closed");
      if (address.size() < 2) throw Error(ErrorCode::kOther, "the peer has sent no address");
      if (!peer) peer = transport->make_peer(address.substr(1));
      return *peer;
    }

    TransportRef transport;
    std::mutex mutex;
    std::unique_ptr<PeerEndpoints> peer;
    bool closed = false;
  };

  std::shared_ptr<State> state_;
  bool by_device_ = false;
};

WorkerTransport::WorkerTransport(size_t workers, uint8_t read_methods)
    : Transport(Service::start("tx-service",
                               [](const std::function<void()>& serve) {
                                 const LogCapture capture;
                                 protect_graph_captures();
                                 serve();
                               })),
      locks(workers),
      read_methods_(read_methods) {
  protect_graph_captures();
  running_generation = fork_generation();
  ++running;
}

WorkerTransport::~WorkerTransport() { --running; }

// A forked child lacks UCX's thread, and would add its descriptors to the parent's epoll set.
void WorkerTransport::check_not_inherited() {
  if (running > 0 && running_generation != fork_generation()) {
    throw Error(ErrorCode::kBackendUnavailable,
                "this process was forked while UCX was running, which UCX does not survive. "
                "Use multiprocessing's \"spawn\" or \"forkserver\"");
  }
}

std::unique_ptr<Connection> WorkerTransport::accept(const Peering&) {
  protect_graph_captures();
  preflight_connection(locks.size());
  return std::make_unique<WorkerConnection>(shared_from_this());
}

std::unique_ptr<Connection> WorkerTransport::connect(const Peering& peer,
                                                     std::string_view address) {
  protect_graph_captures();
  preflight_connection(locks.size());
  const uint8_t common =
      read_methods() & Reader(address).get<uint8_t>() & (peer.direct_copy ? ~0 : ~kCma);
  auto connection = std::make_unique<WorkerConnection>(shared_from_this());
  peer.must_read || (common && !peer.must_push) ? connection->start_reading(common, address)
                                                : connection->start_receiving();
  if (peer.must_push && (common & kDevice)) {
    connection->why_not_rdma = concat("reads over ", device_name, " do not reach the peer");
  }
  return connection;
}

void WorkerTransport::deliver(const PushHeader& header, std::string_view bytes) {
  std::lock_guard lock(receives_mutex_);
  const auto found = receives_.find(header.batch);
  if (found != receives_.end() && found->second->take(header, bytes)) receives_.erase(found);
}

}  // namespace tx::ucx
