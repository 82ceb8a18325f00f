// The reader's side of one lease: reads the chunks that the owner describes into the destination
// tensors, over one connection. protocol/chunks.h explains the exchange.
//
//   stage        event                                          next
//   Reading      every batch has arrived and been unpacked      Confirming, or Closing if granted
//   Reading      a failure, or stop()                           Draining
//   Draining     the requests in flight have ended              Closing
//   Confirming   Released arrives, a failure, or stop()         Closing
//   Closing      its transient registrations have ended         Ended
//
// A batch is built from the next pieces that the owner has described, until the batch or its bounce
// buffer is full. Then its remote keys are attached and it is posted to the transport. When it has
// arrived, its staged bytes are unpacked. Batches are completed in order.
//
// No I/O, clock or thread. Used under the engine's lock.
#pragma once

#include "protocol/importer.h"
#include "protocol/plan.h"

namespace tx {

class ChunkReader {
 public:
  struct Failure {
    enum class Cause {
      kConnection,   // the connection failed, and this reader has closed it
      kAnotherRead,  // the connection was closed already; that is not this read's failure
      kDestination,  // the destination is unusable, so another receive might succeed
      kStopped,
    };

    Cause cause;
    Error error;
    size_t start = 0, end = 0;  // the range of the lease's bytes that was being read
  };

  // `task` owns the reader, calls advance() whenever it is woken, and keeps the reader until that
  // returns true. If `importer` is null there is no lease, and the caller passes all the pieces to
  // add().
  ChunkReader(Task& task, Transports& transports, Importer* importer, ReaderEndPtr end,
              std::vector<const Region*> destinations, uint64_t lease_flags);
  ChunkReader(const ChunkReader&) = delete;
  ~ChunkReader() { unregister(); }

  // Gives the owner's layout of the tensor that starts at a position of the stream. The layout must
  // outlive the reader.
  void add_layout(size_t position, const View& layout) { layouts_[position] = &layout; }
  // Takes the lease that the owner has granted on this offer, if it fits this read, and otherwise
  // sends a Lease frame. `detail` is what follows the LeaseRequest in that frame.
  void take_lease(uint64_t offer, std::string_view detail);
  // Makes the read fail if no bytes arrive for this long while the owner is running.
  void set_stall_timeout(Duration stall_timeout) { stall_timeout_ = stall_timeout; }
  void stop();
  // Returns true once the read has ended. No destination is touched after that.
  bool advance();
  // A failure may be set before advance() has returned true.
  const std::optional<Failure>& failure() const { return failure_; }

  // The bytes that have arrived.
  uint64_t moved() const;

  // The importer calls these as frames arrive. add() takes a chunk's pieces, and returns false if
  // they do not fit the destinations.
  bool add(std::vector<RemotePieces> pieces);
  void on_launched();
  void on_released(std::string_view why_invalid);
  bool uses(const ReaderEnd& end) const { return end_.get() == &end; }
  void wake() { scheduler_.wake(task_); }

 private:
  enum class Stage { kReading, kDraining, kConfirming, kClosing, kEnded };

  struct Batch {
    enum class Stage { kBuilding, kAttaching, kPosting, kLaunching, kMoving, kUnpacking };

    Stage stage = Stage::kBuilding;
    size_t start = 0, end = 0;
    std::vector<Read> reads;
    std::vector<ImportedKeyPtr> keys;  // one for each of `reads`
    StagedBytes staged;
    bool ends_staged_chunk = false;
    RequestPtr request;   // first the attaching of keys, and then the transfer
    RequestPtr launched;  // done when this side's receive of a matched push is launched
    uint64_t number = 0;  // identifies a pushed batch to both sides
    bool owner_launched = false;
    std::optional<Time> attaching_since;
    Time next_attempt, posted_at;
  };

  void read();
  // This and the four steps below return false if the batch has to wait.
  bool advance_to_moving(Batch& batch);
  bool build(Batch& batch);
  bool attach(Batch& batch);
  bool post(Batch& batch);
  bool launch(Batch& batch);
  Connection::PostedPush receive(Batch& batch);
  void ask_for_push(const Batch& batch, bool notify_launch);
  void on_arrived(Batch& batch);
  size_t batch_size() const;
  void check_stall();
  void fail(Failure::Cause cause, Error error, const Batch* batch = nullptr);
  bool drain();
  void release(bool confirm);
  void unregister();

  Task& task_;
  Scheduler& scheduler_;
  Importer* const importer_;
  const ReaderEndPtr end_;
  const std::shared_ptr<Connection> connection_;
  const bool pushed_, matched_;
  const uint64_t lease_flags_;
  Plan plan_;

  Stage stage_ = Stage::kReading;
  std::optional<LeaseId> lease_;  // set while this reader is registered with the importer
  bool released_ = false, confirmed_ = false;
  // Whether the connection's one matched push in flight is this reader's.
  bool has_matched_push_ = false;
  std::optional<Failure> failure_;

  // The pieces that the owner has described, and how far into them batches have been built.
  std::vector<RemotePieces> remote_;
  size_t described_ = 0;  // in bytes
  size_t next_remote_ = 0;
  size_t piece_offset_ = 0;
  std::map<size_t, const View*> layouts_;
  std::list<Batch> batches_;

  std::optional<Duration> stall_timeout_;
  // For check_stall(). `silent` counts the consecutive rounds in which no bytes arrived.
  struct {
    std::optional<Time> due;
    uint64_t query = 0, arrived = 0;
    unsigned silent = 0;
  } round_;
  uint64_t arrived_ = 0;  // the bytes of the batches that have arrived in full
};

}  // namespace tx
