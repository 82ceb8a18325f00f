#include "protocol/plan.h"

#include "base/job_request.h"

namespace tx {
namespace {

// One kernel launch packs any number of small GPU tensors, but up to this many are quicker to copy
// one by one.
constexpr size_t kFewTensors = 4;
// Memory is registered for one transfer's runs only if they cover this part of it.
constexpr size_t kSparsestTransient = 4;

uintptr_t start_of(const Region& region) { return reinterpret_cast<uintptr_t>(region.view.data); }

class StagingJob final : public Job {
 public:
  StagingJob(std::vector<StagedPiece> pieces, Direction direction)
      : pieces_(std::move(pieces)), direction_(direction) {
    std::vector<size_t> sizes;
    for (const StagedPiece& piece : pieces_) sizes.push_back(piece.size);
    plan(sizes);
  }

 private:
  int copy(std::span<const Piece> slice) override {
    for (auto [item, offset, size] : slice) {
      const StagedPiece& piece = pieces_[item];
      auto* packed = reinterpret_cast<std::byte*>(piece.packed + offset);
      if (!piece.region->intact()) continue;
      direction_ == Direction::kPack
          ? pack(piece.region->view, piece.position + offset, size, packed)
          : unpack(packed, piece.region->view, piece.position + offset, size);
    }
    return 0;
  }

  const std::vector<StagedPiece> pieces_;
  const Direction direction_;
};

}  // namespace

bool StagedBytes::copying() const {
  return std::ranges::any_of(copies, [](const RequestPtr& copy) { return copy && !copy->done(); });
}

std::optional<Error> StagedBytes::error() const {
  for (const RequestPtr& copy : copies) {
    if (copy && copy->error()) return copy->error();
  }
  return std::nullopt;
}

void StagedBytes::cancel(Scheduler& scheduler) const {
  for (const RequestPtr& copy : copies) scheduler.cancel(copy);
}

Plan::Plan(Transports& transports, const MemoryDomain& domain, std::vector<const Region*> regions,
           Options options)
    : transports_(transports), domain_(domain), regions_(std::move(regions)), options_(options) {
  for (const Region* region : regions_) size_ += region->view.size;
}

// Returns the region's cached registration, or why it is staged, without a slow call. The result is
// empty if the memory needs no registration, or if the caches lack the one that it needs.
Coverage Plan::look_up(const Region& region) const {
  const View& view = region.view;
  const Access access = region.on_gpu() ? options_.gpu : options_.host;
  if (region.on_gpu() && access == Access::kNone) return StagingReason::kOutOfReach;
  if (!view.contiguous() && !can_move_runs(region)) return StagingReason::kStrided;
  if (access == Access::kNone) return StagingReason::kOutOfReach;
  if (!region.on_gpu() && access == Access::kRegistered) {
    if (view.size <= kLargestUnregistered &&
        HostCache::range_for(region, size_).size <= kLargestUnregistered) {
      return StagingReason::kSmall;
    }
    const Allocation bounds = region.bounds();
    return transports_.platform.host_cache().find(*domain_.transport, bounds.start, bounds.size);
  }
  if (view.size <= kLargestUnregistered && (!region.on_gpu() || regions_.size() > kFewTensors)) {
    return StagingReason::kSmall;
  }
  return access == Access::kDirect ? Coverage()
                                   : domain_.gpu_cache->find(start_of(region), view.size);
}

// On a GPU, one launch of the gather kernel is quicker than a copy for each run.
bool Plan::can_move_runs(const Region& region) const {
  if (region.on_gpu() || region.view.run_size() < options_.shortest_run) return false;
  if (options_.host != Access::kRegistered) return true;
  const Allocation range = HostCache::range_for(region, size_);
  return range.hookable || range.size <= kSparsestTransient * size_;
}

bool Plan::is_unresolved(size_t index) const {
  const Access access = regions_[index]->on_gpu() ? options_.gpu : options_.host;
  return access == Access::kRegistered && !coverage_[index].registration &&
         !coverage_[index].staging;
}

bool Plan::prepare_if_warm() {
  for (const Region* region : regions_) {
    if (coverage_.emplace_back(look_up(*region)).staging || is_unresolved(coverage_.size() - 1)) {
      return false;
    }
  }
  count_hits();
  return prepared_ = true;
}

bool Plan::prepare(Task& task) {
  if (prepared_) return true;
  if (!call_) {
    bool complete = true;
    coverage_.reserve(regions_.size());
    for (const Region* region : regions_) {
      coverage_.push_back(look_up(*region));
      complete &= !is_unresolved(coverage_.size() - 1);
    }
    count_hits();
    if (!complete) {
      Service& service = *domain_.transport->service;
      call_ = transports_.scheduler.track(service.call([this] { register_the_rest(); }), task);
    }
  }
  if (call_ && !call_->done()) return false;
  if (call_ && call_->error()) throw *call_->error();
  finish_preparing();
  return true;
}

void Plan::count_hits() const {
  domain_.transport->counters->hits +=
      std::ranges::count_if(coverage_, [](const Coverage& one) { return bool(one.registration); });
}

// Runs on the service thread.
void Plan::register_the_rest() {
  // The allocations that could not be registered, by address, so that other views of them do not
  // try again.
  std::map<uintptr_t, StagingReason> refused;
  for (size_t i = 0; i < regions_.size() && !abandoned_; ++i) {
    if (!is_unresolved(i)) continue;
    const Region& region = *regions_[i];
    const Allocation bounds = region.bounds();
    const Allocation range =
        region.on_gpu() ? region.allocation() : HostCache::range_for(region, size_);
    Coverage& coverage = coverage_[i];
    if (auto known = refused.find(range.start); known != refused.end()) {
      coverage = known->second;
    } else if (region.on_gpu()) {
      coverage =
          domain_.gpu_cache->acquire(*domain_.transport, bounds.start, bounds.size, region.device);
    } else {
      coverage = transports_.platform.host_cache().acquire(*domain_.transport, bounds.start,
                                                           bounds.size, range);
    }
    if (coverage.staging && coverage.staging != StagingReason::kOverlap && range.start) {
      refused.emplace(range.start, *coverage.staging);
    }
  }
}

void Plan::finish_preparing() {
  std::array<uint64_t, kStagingNames.size()> staged{};
  const int bounce_device = domain_.bounce_pool->device;
  for (size_t i = 0; i < regions_.size(); ++i) {
    const Region& region = *regions_[i];
    if (bounce_device != kHost &&
        (region.on_gpu() ? region.device != bounce_device : !region.view.contiguous())) {
      throw Error(ErrorCode::kOther, "a tensor is out of its GPU's reach");
    }
    if (!coverage_[i].staging) continue;
    staged[size_t(*coverage_[i].staging)] += region.view.size;
    staged_until_ = i + 1;
    staging_gpu_ = std::max(staging_gpu_, region.device);
  }
  for (size_t reason = 0; options_.counted && staged_until_ && reason < staged.size(); ++reason) {
    domain_.transport->counters->staged_bytes[reason] += staged[reason];
  }
  prepared_ = true;
}

bool Plan::close(Task& task) {
  if (call_ && !call_->done()) return false;
  const bool transient = std::ranges::any_of(coverage_, [](const Coverage& one) {
    return one.registration && one.registration->transient;
  });
  coverage_.clear();
  // Registrations end on the service thread, so an empty call behind them shows when they have.
  if (transient) call_ = transports_.scheduler.track(domain_.transport->service->call([] {}), task);
  return !transient;
}

bool Plan::claim_buffer(StagedBytes& staged, Task& task, BouncePool::Holder* holder) {
  if (!has_more_to_stage()) return true;
  if (!staged.claim) staged.claim = domain_.bounce_pool->claim(staging_gpu_, task, holder);
  return staged.claim->buffer();
}

std::optional<Plan::Piece> Plan::next(size_t limit, StagedBytes& staged) {
  if (index_ == regions_.size()) return std::nullopt;
  if (coverage_[index_].staging) {
    const Piece piece = stage(limit, staged);
    return piece.size ? std::optional(piece) : std::nullopt;
  }
  if (const Region& region = *regions_[index_]; !region.view.contiguous()) {
    const Run run = region.view.run_at(offset_, limit);
    const Piece piece{coverage_[index_].registration.get(), start_of(region) + run.offset,
                      run.size};
    consume(run.size);
    return piece;
  }
  // Adjacent tensors under one registration are merged into one piece.
  Piece piece{coverage_[index_].registration.get(), start_of(*regions_[index_]) + offset_, 0};
  do {
    const size_t size = std::min(limit - piece.size, regions_[index_]->view.size - offset_);
    piece.size += size;
    consume(size);
  } while (piece.size < limit && piece.registration && index_ < regions_.size() &&
           coverage_[index_].registration.get() == piece.registration &&
           regions_[index_]->view.contiguous() &&
           start_of(*regions_[index_]) == piece.address + piece.size);
  return piece;
}

std::optional<Plan::Piece> Plan::next_to_describe(StagedBytes& staged) {
  if (index_ == regions_.size() || coverage_[index_].staging ||
      regions_[index_]->view.contiguous()) {
    return next(SIZE_MAX, staged);
  }
  const Region& region = *regions_[index_];
  const Piece piece{coverage_[index_].registration.get(), start_of(region), region.view.size, true};
  consume(piece.size);
  return piece;
}

Plan::Piece Plan::stage(size_t limit, StagedBytes& staged) {
  const BounceBuffer& buffer = *staged.claim->buffer();
  const size_t capacity = std::min(domain_.bounce_pool->buffer_size, options_.chunk_size);
  limit = std::min(limit, capacity - staged.size);
  Piece piece{buffer.registration.get(), buffer.address + staged.size, 0};
  while (piece.size < limit && index_ < regions_.size() && coverage_[index_].staging) {
    const size_t size = std::min(limit - piece.size, regions_[index_]->view.size - offset_);
    staged.pieces.push_back({regions_[index_], offset_, size, piece.address + piece.size});
    piece.size += size;
    consume(size);
  }
  staged.size += piece.size;
  return piece;
}

void Plan::consume(size_t size) {
  lost_memory_ |= !regions_[index_]->intact();
  position_ += size;
  if ((offset_ += size) < regions_[index_]->view.size) return;
  ++index_;
  offset_ = 0;
}

void Plan::copy(StagedBytes& staged, Direction direction, Task& task) {
  const int device = domain_.bounce_pool->device;
  std::vector<StagedPiece> by_host, by_gpus;
  for (const StagedPiece& piece : std::exchange(staged.pieces, {})) {
    (device == kHost && !piece.region->on_gpu() ? by_host : by_gpus).push_back(piece);
  }
  Scheduler& scheduler = transports_.scheduler;
  if (!by_gpus.empty()) {
    staged.copies[1] =
        scheduler.track(domain_.gpu_copier->copy(std::move(by_gpus), direction, device), task);
  }
  if (!by_host.empty()) {
    auto job = std::make_shared<StagingJob>(std::move(by_host), direction);
    staged.copies[0] = scheduler.track(std::make_shared<JobRequest>(std::move(job)), task);
  }
}

}  // namespace tx
