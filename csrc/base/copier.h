// Runs long copies on several cores, outside the engine's lock.
//
// A Job is a copy cut into slices, which threads claim one at a time. The Copier has the helper
// threads. The thread that drives the engine copies slices too, so a job ends even if no helper can
// be started or none is scheduled. Thread-safe.
#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

namespace tx {

constexpr size_t kPiecesPerSlice = 512;  // within IOV_MAX

class Job {
 public:
  virtual ~Job() = default;

  // Copies one slice, if any is left. Helpers take slices from the end of the job. That keeps each
  // part in one core's cache, and keeps direct copies from contending for one page table's lock.
  void work(bool from_the_end);
  // No further slice starts.
  void stop() { stopped_ = true; }
  // No thread is touching the job's memory, and none will again.
  bool ended() const { return exhausted() && active_ == 0; }

  // Whether helper threads can take part.
  bool is_shareable() const { return parallel_ && slices() > 1; }

  uint64_t bytes_copied() const { return bytes_copied_; }

  // Valid once the job has ended: whether every slice succeeded, and the errno of a failed slice.
  bool complete() const { return succeeded_ == slices(); }
  int failure() const { return failure_; }

 protected:
  // A byte range of the job's `item`th tensor, in its packed (row-major) form.
  struct Piece {
    size_t item, offset, size;
  };

  // Cuts tensors of these sizes into slices, at multiples of 4 KiB. A job that is not `parallel`
  // gets no helper threads.
  void plan(const std::vector<size_t>& sizes, bool parallel = true);
  // Copies one slice. Returns 0 or an errno.
  virtual int copy(std::span<const Piece> slice) = 0;

 private:
  friend class Copier;

  size_t slices() const { return starts_.size() - 1; }
  bool exhausted() const { return stopped_ || claimed_ >= slices(); }

  std::vector<Piece> pieces_;
  std::vector<size_t> starts_;  // the index of each slice's first piece, then pieces_.size()
  std::atomic<size_t> claimed_ = 0, from_start_ = 0, from_end_ = 0, active_ = 0, succeeded_ = 0;
  std::atomic<uint64_t> bytes_copied_ = 0;
  bool parallel_ = true;
  std::atomic<bool> stopped_ = false;
  std::atomic<int> failure_ = 0;
  std::optional<std::list<std::shared_ptr<Job>>::iterator> queued_at_;  // under the copier's lock
};

class Copier {
 public:
  ~Copier();

  // Queues the job. The first shareable job starts the helper threads.
  void submit(std::shared_ptr<Job> job);
  // Copies one slice on the calling thread. False if no job has one left.
  bool work(bool from_the_end = false);
  // Takes a job off the queue, so that the copier stops holding the job and its memory.
  void forget(Job& job);

 private:
  void run_helper();
  void keep_helpers_off_this_core();

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::list<std::shared_ptr<Job>> jobs_;
  std::vector<std::thread> helpers_;
  std::atomic<int> avoided_core_ = -1;
  bool started_ = false;
  bool stopping_ = false;
};

}  // namespace tx
