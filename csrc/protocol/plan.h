// Treats a list of tensors as one stream of bytes, and decides for each tensor whether a transport
// moves it in place or it is staged through a bounce buffer.
//
// The owner and the reader of a lease each have a Plan for their own memory. After prepare() has
// registered that memory, next() walks the stream piece by piece, and copy() packs or unpacks the
// pieces that are staged. A Plan must outlive the requests that it starts.
//
// Used under the engine's lock.
#pragma once

#include "protocol/transports.h"

namespace tx {

// The staged bytes of a chunk or of a batch. They share one bounce buffer.
struct StagedBytes {
  bool copying() const;
  // Returns the first error of the copies. Valid once they have ended.
  std::optional<Error> error() const;
  void cancel(Scheduler& scheduler) const;

  std::unique_ptr<BouncePool::Claim> claim;
  size_t size = 0;
  std::vector<StagedPiece> pieces;
  std::array<RequestPtr, 2> copies;  // the CPU's copy, and the GPUs' copy
};

class Plan {
 public:
  struct Options {
    Access host, gpu;
    size_t chunk_size;
    size_t shortest_run;  // a strided tensor with shorter runs is staged
    bool counted = true;  // whether its staged bytes count in stats()
  };

  // A contiguous range for the transport to move: part of the tensors, or of a bounce buffer.
  struct Piece {
    const Registration* registration;
    uintptr_t address;
    size_t size;
    bool strided = false;  // it is a whole strided tensor instead, and `address` is View::data
  };

  // The regions must outlive the plan.
  Plan(Transports& transports, const MemoryDomain& domain, std::vector<const Region*> regions,
       Options options);

  // Prepares the plan and returns true if every tensor can be moved in place with no new
  // registration. After false, the plan must be dropped.
  bool prepare_if_warm();
  // Finds or makes the registrations. Until they are ready, returns false and will wake `task`.
  bool prepare(Task& task);
  bool is_prepared() const { return prepared_; }
  // Makes prepare() skip the remaining registrations. Afterwards the plan can only be closed.
  void abandon() { abandoned_ = true; }
  // Releases the registrations. Transient ones must end before their memory is freed, so until they
  // have ended it returns false and will wake `task`.
  bool close(Task& task);

  size_t size() const { return size_; }
  size_t position() const { return position_; }
  // Claims the bounce buffer that next() may need. If none is free, returns false and will wake
  // `task`.
  bool claim_buffer(StagedBytes& staged, Task& task, BouncePool::Holder* holder = nullptr);
  bool has_more_to_stage() const { return index_ < staged_until_; }
  // Returns the next piece, of up to `limit` bytes, and adds it to `staged` if it is staged.
  // Returns nothing at the end of the stream, or if the bounce buffer is full.
  std::optional<Piece> next(size_t limit, StagedBytes& staged);
  // Like next() with no limit, but a strided tensor that stays in place is a single piece.
  std::optional<Piece> next_to_describe(StagedBytes& staged);
  // Starts the copies between the tensors and the bounce buffer. They skip a tensor whose storage
  // has been freed or moved; the transfer then fails when it ends.
  void copy(StagedBytes& staged, Direction direction, Task& task);
  // Whether next() has met a tensor whose storage has been freed or moved.
  bool lost_memory() const { return lost_memory_; }

 private:
  Coverage look_up(const Region& region) const;
  bool can_move_runs(const Region& region) const;
  // Whether that region needs a registration that it lacks, and is not staged instead.
  bool is_unresolved(size_t index) const;
  void count_hits() const;
  void register_the_rest();
  void finish_preparing();
  Piece stage(size_t limit, StagedBytes& staged);
  void consume(size_t size);

  Transports& transports_;
  const MemoryDomain& domain_;
  const std::vector<const Region*> regions_;
  const Options options_;
  size_t size_ = 0;

  std::vector<Coverage> coverage_;  // for each region
  bool prepared_ = false;
  std::atomic<bool> abandoned_ = false;
  RequestPtr call_;
  size_t staged_until_ = 0;  // the index after that of the last staged region
  int staging_gpu_ = kHost;

  size_t position_ = 0;
  size_t index_ = 0, offset_ = 0;  // the next region, and the position within it
  bool lost_memory_ = false;
};

}  // namespace tx
