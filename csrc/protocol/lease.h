// An owner's memory, kept in place for one reader. chunks.h has the frames.
//
//   stage       event                                        next
//   Serving     the offer is withdrawn, or the end closes    Stopped
//   either      Release                                      Closing
//   either      the link ends                                Stopped, and Closing after 2 s
//   Closing     its requests and registrations have ended    the end
//
// While Serving it waits for the caller's stream, registers, and then sends each chunk as soon as
// that is packed. While Stopped it touches none of the memory, but keeps it alive and registered,
// since a transport may serve a read with no check of its own.
// No I/O, clock or thread. Used under the engine's lock.
#pragma once

#include "protocol/exporter.h"
#include "protocol/plan.h"

namespace tx {

class Lease final : public Task {
 public:
  struct Tensors {
    std::vector<Region> regions;
    std::shared_ptr<void> keep_alive;
    FencePtr fence;
  };

  // The flags are a LeaseRequest's.
  Lease(std::shared_ptr<Exporter> exporter, LeaseId id, std::shared_ptr<OwnerEnd> end,
        Tensors tensors, uint64_t flags);

  // Starts it unasked, if it is warm. Otherwise it can only be dropped.
  bool grant();
  // Push, ChunkDone or Release.
  void handle(FrameType type, std::string_view body);
  void withdraw();
  void linger();
  bool uses(const OwnerEnd& end) const { return end_.get() == &end; }

 private:
  enum class Stage { kServing, kStopped, kClosing, kEnded };

  struct Chunk {
    std::vector<Descriptor> descriptors;
    StagedBytes staged;
    bool built = false, sent = false;
    bool counted = false;  // among the link's bounce buffers
  };

  struct Push {
    Connection::Transfer transfer;
    bool tell_launch;
  };

  void advance() override;
  void serve();
  bool has_passed_fence();
  bool build(Chunk& chunk);
  void send(Chunk& chunk);
  void on_push(std::string_view body);
  void follow_pushes();
  // Cancels its requests. True if they have all ended.
  bool stop();
  void drop(std::list<Chunk>::iterator chunk);
  void finish();

  const std::shared_ptr<Exporter> exporter_;
  ControlLink& link_;
  Scheduler& scheduler_;
  const LeaseId id_;
  const std::shared_ptr<OwnerEnd> end_;
  Tensors tensors_;
  const bool pushed_;
  Plan plan_;

  Stage stage_ = Stage::kServing;
  RequestPtr fence_wait_;
  bool announced_;            // the reader knows of it
  std::list<Chunk> chunks_;   // the staged ones that the reader has yet to read, and the next one
  std::list<Span> unpushed_;  // of the chunks that were sent
  std::list<Push> pushes_;
  bool confirm_ = false;
  Time linger_until_ = kNever;
};

}  // namespace tx
