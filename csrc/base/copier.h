// Runs long copies on several cores, outside the engine's lock. Thread-safe.
//
// A Job is a list of slices that threads claim one at a time. Whoever drives the engine works on
// it too, so a job ends even if no helper thread can be started, or none is given a core.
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

  // Copies one slice, if any is left. Helpers start from the far end: that keeps each part in one
  // core's cache, and keeps direct copies from contending for one page table's lock.
  void work(bool from_the_end);
  // No further slice starts.
  void stop() { stopped_ = true; }
  // No thread is touching the job's memory, and none will again.
  bool ended() const { return exhausted() && active_ == 0; }

  bool is_shareable() const { return parallel_ && slices() > 1; }

  uint64_t bytes_copied() const { return bytes_copied_; }

  // Once it has ended: whether every slice ran, and the errno of one that failed.
  bool complete() const { return succeeded_ == slices(); }
  int failure() const { return failure_; }

 protected:
  // A range of the packed form of the job's `item`th tensor.
  struct Piece {
    size_t item, offset, size;
  };

  // Cuts tensors of these sizes into slices, at multiples of 4 KiB. Unless several threads can
  // work on it at once, it gets no helpers.
  void plan(const std::vector<size_t>& sizes, bool parallel = true);
  // Returns 0 or an errno.
  virtual int copy(std::span<const Piece> slice) = 0;

 private:
  friend class Copier;

  size_t slices() const { return starts_.size() - 1; }
  bool exhausted() const { return stopped_ || claimed_ >= slices(); }

  std::vector<Piece> pieces_;
  std::vector<size_t> starts_;  // each slice's first piece, and the end of the last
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

  void submit(std::shared_ptr<Job> job);
  // Copies one slice on the calling thread. False if no job has one left.
  bool work(bool from_the_end = false);
  // Drops a job that was stopped, and with it the memory that it holds.
  void forget(Job& job);

 private:
  void help();
  void keep_helpers_off_this_core();

  std::mutex mutex_;
  std::condition_variable wanted_;
  std::list<std::shared_ptr<Job>> jobs_;
  std::vector<std::thread> helpers_;
  std::atomic<int> avoided_core_ = -1;
  bool started_ = false;
  bool stopping_ = false;
};

}  // namespace tx
