// Some tensors as one stream of bytes, each part of which is moved in place or staged.
// Used under the engine's lock. It must outlive the requests that it starts.
#pragma once

#include "protocol/transports.h"

namespace tx {

// The staged bytes of a chunk or of a batch. They share one bounce buffer.
struct StagedBytes {
  bool copying() const;
  // The first error of the copies, once they have ended.
  std::optional<Error> error() const;
  void cancel(Scheduler& scheduler) const;

  std::unique_ptr<BouncePool::Claim> claim;
  size_t size = 0;
  std::vector<StagedPiece> pieces;
  std::array<RequestPtr, 2> copies;  // by the host, and by GPUs
};

class Plan {
 public:
  struct Options {
    Access host, gpu;
    size_t chunk_size;
    bool counted = true;  // in stats()
  };

  struct Piece {
    const Registration* registration;
    uintptr_t address;
    size_t size;
  };

  // The regions outlive it.
  Plan(Transports& transports, const MemoryDomain& domain, std::vector<const Region*> regions,
       Options options);

  // Whether all of it can be moved in place, with no slow call. If so it is prepared.
  bool prepare_if_warm();
  // Finds or makes its registrations. False until then, and the task is woken.
  bool prepare(Task& task);
  bool is_prepared() const { return prepared_; }
  // Makes prepare() end sooner. Afterwards it can only be closed.
  void abandon() { abandoned_ = true; }
  // Lets go of the registrations. False until those that must end before their memory goes have.
  bool close(Task& task);

  size_t size() const { return size_; }
  size_t position() const { return position_; }
  // Gets the bounce buffer that next() may need. False until then, and the task is woken.
  bool claim_buffer(StagedBytes& staged, Task& task, BouncePool::Holder* holder = nullptr);
  bool has_more_to_stage() const { return index_ < staged_until_; }
  // Up to `most` of the next bytes; or nothing, at the end or if the bounce buffer is full.
  std::optional<Piece> next(size_t most, StagedBytes& staged);
  // Starts the copies between the tensors and the bounce buffer. They pass over a tensor that has
  // lost its memory, which fails the transfer at its end.
  void copy(StagedBytes& staged, Direction direction, Task& task);
  // Whether next() has come across such a tensor.
  bool lost_memory() const { return lost_memory_; }

 private:
  Coverage look_up(const Region& region) const;
  bool is_unresolved(size_t index) const;
  void count_hits() const;
  void register_the_rest();
  void finish_preparing();
  Piece stage(size_t most, StagedBytes& staged);
  void pass(size_t size);

  Transports& transports_;
  const MemoryDomain& domain_;
  const std::vector<const Region*> regions_;
  const Options options_;
  size_t size_ = 0;

  std::vector<Coverage> coverage_;  // for each region
  bool prepared_ = false;
  std::atomic<bool> abandoned_ = false;
  RequestPtr call_;
  size_t staged_until_ = 0;  // the region after the last one that is staged
  int staging_gpu_ = kHost;

  size_t position_ = 0;
  size_t index_ = 0, offset_ = 0;  // the next region, and the position within it
  bool lost_memory_ = false;
};

}  // namespace tx
