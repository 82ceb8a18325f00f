#include "memory/bounce_pool.h"

#include <algorithm>

#include "base/bytes.h"
#include "memory/mappings.h"

namespace tx {
namespace {

// Past this size the pool grows only slowly. It does still grow, since stopped peers may hold every
// buffer and must not block the other peers.
constexpr size_t kSoftLimit = 256 * MiB;
constexpr Duration kSlowGrowthInterval = 1s;
// If claims wait this long with none served, the oldest buffer of another Holder is reclaimed.
constexpr Duration kWaitBeforeReclaiming = 5s;
constexpr Duration kIdleBeforeShrinking = 2s;

}  // namespace

BouncePool::Claim::Claim(std::shared_ptr<BouncePool> pool, int gpu, Task& task, Holder* holder)
    : pool_(std::move(pool)), gpu_(gpu), task_(task), holder_(holder) {
  if (pool_->waiting_.empty()) pool_->last_served_ = pool_->scheduler_.now();
  place_ = pool_->waiting_.insert(pool_->waiting_.end(), this);
}

BouncePool::Claim::~Claim() {
  (buffer_ ? pool_->served_ : pool_->waiting_).erase(place_);
  if (!buffer_) return;
  pool_->last_returned_ = pool_->scheduler_.now();
  pool_->free_.push_back(std::move(buffer_));  // cannot throw: the capacity is reserved
  error_of([&] { pool_->scheduler_.wake(*pool_); });
}

BouncePool::BouncePool(Scheduler& scheduler, std::shared_ptr<Registrar> registrar, Gpus& gpus,
                       int device, size_t buffer_size)
    : device(device),
      buffer_size(buffer_size),
      scheduler_(scheduler),
      registrar_(std::move(registrar)),
      gpus_(gpus) {}

std::unique_ptr<BouncePool::Claim> BouncePool::claim(int gpu, Task& task, Holder* holder) {
  auto self = std::static_pointer_cast<BouncePool>(shared_from_this());
  auto claim = std::make_unique<Claim>(std::move(self), gpu, task, holder);
  serve();
  if (!waiting_.empty()) scheduler_.wake(*this);
  return claim;
}

std::vector<std::shared_ptr<void>> BouncePool::close() {
  std::vector<std::shared_ptr<void>> memory;
  for (const BounceBufferPtr& buffer : std::exchange(free_, {})) memory.push_back(buffer->memory);
  registrar_.reset();
  return memory;
}

void BouncePool::advance() {
  if (call_ && call_->done()) {
    free_.reserve(size() + 1);
    if (call_->error()) registrar_->counters->note_refusal(*call_->error());
    if (call_->error() && !pending_) next_growth_ = scheduler_.now() + kSlowGrowthInterval;
    if (pending_) free_.push_back(std::move(pending_));
    call_.reset();
  }
  serve();
  if (!call_) waiting_.empty() ? shrink() : grow_or_reclaim();
}

void BouncePool::serve() {
  while (!waiting_.empty() && !free_.empty()) {
    Claim& claim = *waiting_.front();
    if (claim.gpu_ != kHost && !free_.back()->serves_gpu) {
      if (call_) return;
      // Pinning may fail. The buffer still works then, but the driver stages each copy once more.
      start([this, gpu = claim.gpu_, buffer = free_.back()] {
        buffer->serves_gpu = true;
        buffer->pin = gpus_.pin(gpu, buffer->address, buffer_size);
      });
      pending_ = std::move(free_.back());
      return free_.pop_back();
    }
    scheduler_.wake(claim.task_);
    claim.buffer_ = std::move(free_.back());
    free_.pop_back();
    served_.splice(served_.end(), waiting_, claim.place_);
    last_served_ = scheduler_.now();
  }
}

void BouncePool::grow_or_reclaim() {
  const Time now = scheduler_.now();
  if (now >= last_served_ + kWaitBeforeReclaiming) {
    const Holder* own = waiting_.front()->holder_;
    auto oldest = std::ranges::find_if(
        served_, [&](const Claim* claim) { return claim->holder_ && claim->holder_ != own; });
    if (oldest != served_.end()) (*oldest)->holder_->reclaim();
    last_served_ = now;
  }
  const bool large = size() * buffer_size >= kSoftLimit;
  const Time growth = std::max(next_growth_, large ? last_served_ + kSlowGrowthInterval : now);
  if (growth > now) return set_timer(growth);
  start([this] { pending_ = make_buffer(); });
}

void BouncePool::shrink() {
  if (size() <= 1 || std::ranges::all_of(free_, &BounceBuffer::serves_gpu)) return;
  const Time when = last_returned_ + kIdleBeforeShrinking;
  if (when > scheduler_.now()) return set_timer(when);
  size_t surplus = size() - 1;
  std::erase_if(free_, [&](const BounceBufferPtr& buffer) {
    return !buffer->serves_gpu && surplus > 0 && surplus--;
  });
}

void BouncePool::start(std::function<void()> slow_call) {
  call_ = scheduler_.track(registrar_->service->call(std::move(slow_call)), *this);
}

void BouncePool::set_timer(Time when) {
  if (timer_ > scheduler_.now() && timer_ <= when) return;
  scheduler_.wake_at(timer_ = when, *this);
}

// Runs on the service thread.
BounceBufferPtr BouncePool::make_buffer() {
  auto buffer = std::make_unique<BounceBuffer>();
  if (device == kHost) {
    buffer->memory = map_pages(buffer_size);
    buffer->address = reinterpret_cast<uintptr_t>(buffer->memory.get());
  } else {
    Gpus::Memory memory = gpus_.allocate(device, buffer_size);
    *buffer = {.memory = std::move(memory.owner), .address = memory.address, .serves_gpu = true};
  }
  auto add = [&] {
    buffer->registration = registrar_->add(buffer->address, buffer_size, device, buffer->memory);
  };
  device == kHost ? add() : gpus_.with_context(device, add);

  registrar_->counters->bounce_bytes += buffer_size;
  auto drop = [counters = registrar_->counters, size = buffer_size](BounceBuffer* dropped) {
    counters->bounce_bytes -= size;
    std::default_delete<BounceBuffer>()(dropped);
  };
  return destroyed_on(registrar_->service, BounceBufferPtr(buffer.release(), drop));
}

}  // namespace tx
