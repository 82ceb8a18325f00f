#include "base/copier.h"

#include <sched.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "base/bytes.h"
#include "base/thread.h"

namespace tx {
namespace {

// A slice is long enough to hide a system call, and short enough that cancelling is prompt.
constexpr size_t kSmallestSlice = 128 * KiB, kLargestSlice = 2 * MiB;
constexpr size_t kSmallestSharedJob = 512 * KiB;  // a smaller one is over before a helper wakes
constexpr size_t kSliceAlignment = 4 * KiB;
// A few cores saturate a CPU socket's memory bandwidth. More helpers would only take cores from the
// application.
constexpr int kMostHelpers = 3;

int usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores)) return std::thread::hardware_concurrency();
  return CPU_COUNT(&cores);
}

int wanted_helpers() { return std::clamp(usable_cores() - 1, 0, kMostHelpers); }

}  // namespace

void Job::plan(const std::vector<size_t>& sizes, bool parallel) {
  parallel_ = parallel;
  size_t total = std::accumulate(sizes.begin(), sizes.end(), size_t(0));
  // Aim for one slice per thread, up to kLargestSlice. More slices would be slower, since direct
  // copies contend for a page table's lock at the start of each slice.
  static const size_t threads = 1 + wanted_helpers();
  size_t slice_size =
      total < kSmallestSharedJob || !parallel
          ? kLargestSlice
          : std::clamp(total / threads + kSliceAlignment, kSmallestSlice, kLargestSlice);
  size_t filled = slice_size;
  for (size_t item = 0; item < sizes.size(); ++item) {
    for (size_t offset = 0; offset < sizes[item];) {
      if (filled + kSliceAlignment > slice_size ||
          pieces_.size() - starts_.back() == kPiecesPerSlice) {
        starts_.push_back(pieces_.size());
        filled = 0;
      }
      size_t size =
          std::min(sizes[item] - offset, (slice_size - filled) / kSliceAlignment * kSliceAlignment);
      pieces_.push_back({item, offset, size});
      offset += size;
      filled += size;
    }
  }
  starts_.push_back(pieces_.size());
}

void Job::work(bool from_the_end) {
  ++active_;  // before the claim, so that ended() never misses a slice that is about to run
  if (!stopped_ && claimed_++ < slices()) {
    size_t slice = from_the_end ? slices() - 1 - from_end_++ : from_start_++;
    const std::span pieces(&pieces_[starts_[slice]], starts_[slice + 1] - starts_[slice]);
    if (int code = copy(pieces)) {
      failure_ = code;
      stop();
    } else {
      bytes_copied_ += std::transform_reduce(pieces.begin(), pieces.end(), size_t(0), std::plus(),
                                             std::mem_fn(&Piece::size));
      ++succeeded_;
    }
  }
  --active_;
}

Copier::~Copier() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void Copier::submit(std::shared_ptr<Job> job) {
  bool shareable = job->is_shareable();
  {
    std::lock_guard lock(mutex_);
    job->queued_at_ = jobs_.insert(jobs_.end(), job);
    if (shareable && !std::exchange(started_, true)) {
      try {
        helpers_.reserve(kMostHelpers);
        for (int i = wanted_helpers(); i > 0; --i) {
          helpers_.push_back(start_thread("tx-copy", [this] { run_helper(); }));
        }
      } catch (const std::exception&) {
        // Out of threads or memory: the copies run on fewer cores.
      }
    }
  }
  if (!shareable) return;
  keep_helpers_off_this_core();
  has_work_.notify_all();
}

// With no core idle, the kernel would wake a helper on the core of the thread that it should help.
void Copier::keep_helpers_off_this_core() {
  int core = sched_getcpu();
  cpu_set_t cores;
  if (core == avoided_core_.exchange(core) || sched_getaffinity(0, sizeof cores, &cores)) return;
  CPU_CLR(core, &cores);
  for (std::thread& helper : helpers_) {
    pthread_setaffinity_np(helper.native_handle(), sizeof cores, &cores);  // fails if none is left
  }
}

bool Copier::work(bool from_the_end) {
  std::unique_lock lock(mutex_);
  if (jobs_.empty()) return false;
  // Jobs take turns, so that a small one does not wait for a huge one.
  std::shared_ptr<Job> job = jobs_.front();
  jobs_.splice(jobs_.end(), jobs_, jobs_.begin());
  lock.unlock();
  job->work(from_the_end);
  if (job->exhausted()) forget(*job);
  return true;
}

void Copier::forget(Job& job) {
  std::lock_guard lock(mutex_);
  if (job.queued_at_) jobs_.erase(*std::exchange(job.queued_at_, std::nullopt));
}

void Copier::run_helper() {
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
    if (stopping_) return;
    lock.unlock();
    while (work(true)) continue;
    lock.lock();
  }
}

}  // namespace tx
