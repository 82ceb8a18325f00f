#include "protocol/transports.h"

#include "protocol/exporter.h"

namespace tx {

bool RunningTransport::has_started_or_failed(Task& waiter) {
  if (!has_started_or_failed()) waiters_.add(waiter);
  return has_started_or_failed();
}

void RunningTransport::revoke_ended_keys() {
  if (stage_ != Stage::kRunning || transport().ended->empty()) return;
  for (uint64_t serial : transport().ended->take()) {
    while (auto sent = sent_.extract(serial)) {
      if (auto end = sent.mapped().lock()) end->revoke(serial);
    }
  }
}

void RunningTransport::advance() {
  if (stage_ == Stage::kQueued && may_start()) {
    const auto error = error_of([&] { start_ = transports_.platform.start(spec); });
    error ? void(failure_ = error->what()) : void(transports_.scheduler.track(start_, *this));
    stage_ = Stage::kStarting;
  }
  if (stage_ == Stage::kStarting && start_ && start_->done()) {
    start_->error() ? void(failure_ = start_->error()->what()) : allocate();
    start_.reset();
  }
  if (stage_ == Stage::kAllocating && call_->done()) {
    if (!call_->error()) {
      stage_ = Stage::kRunning;
      return waiters_.wake_all(transports_.scheduler);
    }
    failure_ = concat("it cannot register its bounce buffers: ", call_->error()->what());
    stop();
  }
  if (stage_ == Stage::kStopping ? call_->done() : failure_ && stage_ != Stage::kEnded) {
    stage_ = Stage::kEnded;
    waiters_.wake_all(transports_.scheduler);
    const auto listed = transports_.running_.find(spec);
    if (listed != transports_.running_.end() && listed->second.get() == this) {
      transports_.running_.erase(listed);
    }
  }
}

bool RunningTransport::may_start() {
  for (const auto& [other_spec, other] : transports_.running_) {
    if (!spec.rdma_only || !other_spec.rdma_only || other->stage_ == Stage::kQueued) continue;
    if (!other->has_started_or_failed(*this)) return false;
    failure_ = concat("\"auto\" starts one backend, and ", other_spec.route, " is running");
    return false;
  }
  return true;
}

void RunningTransport::allocate() {
  Platform& platform = transports_.platform;
  const ServicePtr service = start_->transport->service;
  const TransportPtr transport = destroyed_on(service, std::move(start_->transport));
  transport->counters = platform.counters;
  transport->ended->set_wakeup([queue = transports_.scheduler.completions] { queue->wake(); });
  const auto gpu_cache = std::make_shared<GpuCache>(platform.gpus(), platform.counters, service);
  for (MemoryDomain* domain : {&source, &destination}) {
    *domain = {transport, gpu_cache,
               std::make_shared<BouncePool>(transports_.scheduler, transport, platform.gpus(),
                                            transport->bounce_device, transport->bounce_size),
               destroyed_on<GpuCopier>(service, platform.gpus().make_copier(service))};
  }
  call_ = transports_.scheduler.track(service->call([this, device = transport->bounce_device] {
    for (MemoryDomain* domain : {&source, &destination}) {
      // Load the copy kernel now. Loading waits for the GPU, and later an NCCL kernel on that GPU
      // may be waiting for this thread.
      if (device != kHost) domain->gpu_copier->prepare(device);
      domain->bounce_pool->add_first_buffer();
    }
  }),
                                      *this);
  stage_ = Stage::kAllocating;
}

// The transport must have no requests in flight.
void RunningTransport::stop() {
  TransportPtr transport = source.transport;
  const ServicePtr service = transport->service;
  for (MemoryDomain* domain : {&source, &destination}) {
    for (auto& memory : domain->bounce_pool->close()) memory_.push_back(std::move(memory));
    domain->gpu_cache->clear();
    *domain = {};
  }
  transports_.platform.host_cache().forget(*transport);
  transport->ended->set_wakeup(nullptr);
  // The service thread ends the registrations, then destroys the transport, and only then frees the
  // memory.
  transport.reset();
  call_ = transports_.scheduler.track(service->call([memory = std::move(memory_)] {}), *this);
  stage_ = Stage::kStopping;
}

RunningTransportPtr Transports::start(const TransportSpec& spec) {
  RunningTransportPtr& running = running_[spec];
  if (!running || running->stage_ == RunningTransport::Stage::kStopping) {
    running = std::make_shared<RunningTransport>(*this, spec);
    scheduler.wake(*running);
  }
  return running;
}

bool Transports::run() {
  for (const auto& [spec, running] : running_) running->revoke_ended_keys();
  const bool worked = scheduler.run();
  if (closing_) stop_unused_transports();
  return worked;
}

void Transports::remove_lingering(Task& lease, std::shared_ptr<void> memory) {
  lingering_.erase(lease.shared_from_this());
  if (!closing_) return;
  for (const auto& [spec, running] : running_) running->memory_.push_back(memory);
}

void Transports::stop_unused_transports() {
  if (open_links > 0 || !lingering_.empty() || !scheduler.idle()) return;
  for (const auto& [spec, running] : running_) {
    if (running->stage_ == RunningTransport::Stage::kRunning) running->stop();
  }
}

void Transports::close() {
  closing_ = true;
  for (const auto& lease : lingering_) scheduler.wake(*lease);
}

}  // namespace tx
