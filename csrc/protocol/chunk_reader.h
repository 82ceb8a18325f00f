// Reads one lease over one connection. chunks.h has the frames.
//
//   stage        event                                          next
//   Reading      every batch has arrived and been unpacked      Confirming, or Closing if granted
//   Reading      a failure, or stop()                           Draining
//   Draining     the requests in flight have ended              Closing
//   Confirming   Released, a failure, or stop()                 Closing
//   Closing      its transient registrations have ended         the end
//
// A batch takes the pieces that the owner has told of, until it or its bounce buffer is full. It
// has its keys attached, is posted, arrives, and is unpacked. Batches arrive in order.
// No I/O, clock or thread. Used under the engine's lock.
#pragma once

#include "protocol/importer.h"
#include "protocol/plan.h"

namespace tx {

class ChunkReader {
 public:
  struct Failure {
    enum class Cause {
      kConnection,   // which this has closed
      kAnotherRead,  // which had closed it, and has the blame
      kDestination,  // so another receive might succeed
      kStopped,
    };

    Cause cause;
    Error error;
    size_t start = 0, end = 0;  // the bytes that it was reading
  };

  // The task owns it, calls advance() whenever it is woken, and keeps it until that returns true.
  // With no importer there is no lease, and add() gives all the pieces.
  ChunkReader(Task& task, Transports& transports, Importer* importer, ReaderEndPtr end,
              std::vector<const Region*> destinations, uint64_t lease_flags);
  ChunkReader(const ChunkReader&) = delete;
  ~ChunkReader() { leave(); }

  // Takes the lease that was granted, if that is the right one, and otherwise asks for one.
  void take_lease(uint64_t offer, std::string_view detail);
  // It fails once the owner has been running for this long and nothing has arrived.
  void set_stall_timeout(Duration stall_timeout) { stall_timeout_ = stall_timeout; }
  void stop();
  // True once it has ended, and touches no destination again.
  bool advance();
  // It may be set before the end.
  const std::optional<Failure>& failure() const { return failure_; }

  // The bytes that have arrived.
  uint64_t moved() const;

  // For the importer. add() is false if the pieces do not fit.
  bool add(std::vector<RemotePieces> pieces);
  void on_launched();
  void on_released(std::string_view why_void);
  bool uses(const ReaderEnd& end) const { return end_.get() == &end; }
  void wake() { scheduler_.wake(task_); }

 private:
  enum class Stage { kReading, kDraining, kConfirming, kClosing, kEnded };

  struct Batch {
    enum class Stage { kBuilding, kAttaching, kPosting, kLaunching, kMoving, kUnpacking };

    Stage stage = Stage::kBuilding;
    size_t start = 0, end = 0;
    std::vector<Read> reads;
    std::vector<ImportedKeyPtr> keys;  // for each of those
    StagedBytes staged;
    bool ends_staged_chunk = false;
    RequestPtr request;   // attaches its keys, and then moves its bytes
    RequestPtr launched;  // of our matched receive
    uint64_t number = 0;  // of a push
    bool owner_launched = false;
    std::optional<Time> attaching_since;
    Time next_attempt, posted_at;
  };

  void read();
  bool advance_to_moving(Batch& batch);
  bool build(Batch& batch);
  bool attach(Batch& batch);
  bool post(Batch& batch);
  bool launch(Batch& batch);
  Connection::Transfer receive(Batch& batch);
  void ask_for_push(const Batch& batch, bool tell_launch);
  void on_arrived(Batch& batch);
  size_t batch_size() const;
  void check_stall();
  void fail(Failure::Cause cause, Error error, const Batch* batch = nullptr);
  bool drain();
  void release(bool confirm);
  void leave();

  Task& task_;
  Scheduler& scheduler_;
  Importer* const importer_;
  const ReaderEndPtr end_;
  const std::shared_ptr<Connection> connection_;
  const bool pushed_, matched_;
  const uint64_t lease_flags_;
  Plan plan_;

  Stage stage_ = Stage::kReading;
  std::optional<LeaseId> lease_;  // while the importer knows of it
  bool released_ = false, confirmed_ = false;
  bool has_matched_push_ = false;
  std::optional<Failure> failure_;

  std::vector<RemotePieces> remote_;
  size_t told_ = 0;  // bytes
  size_t next_remote_ = 0;
  uint32_t next_piece_ = 0;
  size_t piece_offset_ = 0;
  std::list<Batch> batches_;

  std::optional<Duration> stall_timeout_;
  struct {
    std::optional<Time> due;
    uint64_t query = 0, arrived = 0;
    unsigned silent = 0;
  } round_;
  uint64_t arrived_ = 0;  // bytes of whole batches
};

}  // namespace tx
