// The owner's side of one lease: keeps tensors in place and registered for one reader, and sends
// the chunks that describe them. protocol/chunks.h explains the exchange.
//
//   stage       event                                              next
//   Serving     the offer is withdrawn, or the connection closes   Stopped
//   either      Release arrives                                    Closing
//   either      the link ends                                      Stopped, and Closing after 2 s
//   Closing     its requests and registrations have ended          Ended
//
// While Serving, a lease waits for the caller's CUDA stream, registers the memory, and then sends
// each chunk as soon as its staged bytes are packed. While Stopped, it touches none of the memory.
// It still keeps the memory alive and registered, because a transport may serve a remote read
// without checking that the memory is valid.
//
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

  // `flags` are those of LeaseRequest.
  Lease(std::shared_ptr<Exporter> exporter, LeaseId id, std::shared_ptr<OwnerEnd> end,
        Tensors tensors, uint64_t flags);

  // Starts the lease without a request from the reader. Returns false if a tensor would have to be
  // registered or staged first; the lease must then be dropped.
  bool grant();
  // Handles a Push, ChunkDone or Release frame.
  void handle(FrameType type, std::string_view body);
  // Stops serving, because the offer has been withdrawn.
  void withdraw();
  // Stops serving, because the link has ended. No Release can arrive, so a timer ends the lease.
  void linger();
  bool uses(const OwnerEnd& end) const { return end_.get() == &end; }

 private:
  enum class Stage { kServing, kStopped, kClosing, kEnded };

  struct Chunk {
    std::vector<Descriptor> descriptors;
    StagedBytes staged;
    bool built = false, sent = false;
    bool counted = false;  // in the exporter's count of bounce buffers
  };

  struct Push {
    Connection::PostedPush transfer;
    bool notify_launch;
  };

  void advance() override;
  void serve();
  bool has_passed_fence();
  bool build(Chunk& chunk);
  void send(Chunk& chunk);
  void on_push(std::string_view body);
  void check_pushes();
  // Cancels the lease's requests. Returns true if they have all ended.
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
  bool announced_;            // the reader knows of this lease
  std::list<Chunk> chunks_;   // the staged chunks that are still unread, and the next chunk
  std::list<Span> unpushed_;  // memory that sent chunks describe and no Push has asked for
  std::list<Push> pushes_;
  // Whether the reader wants a Released frame.
  bool confirm_ = false;
  // kNever while the link is open. Time() means that advance() has yet to start the timer.
  Time linger_until_ = kNever;
};

}  // namespace tx
