// An endpoint, below Python: it owns the lock, the links, both halves of the protocol and the
// transports, and its poll() is one turn of the progress loop.
//
// Every method is thread-safe, and none needs the GIL. Only wait(), wait_any(), wait_for_writes(),
// stop_unused_transports(), drain(), finish_closing() and take_unclaimed() block.
#pragma once

#include "engine/connection_manager.h"
#include "engine/progress.h"

namespace tx {

class Engine final : Progress::Work, public std::enable_shared_from_this<Engine> {
 public:
  struct Status {
    EndpointCounters counters;
    size_t links, pending, publications, queued_messages, queued_bytes;
    std::vector<PeerHistory> peers;
  };

  // The tensor bytes of a transfer that have moved, and their total once that is known.
  using Bytes = std::pair<uint64_t, std::optional<uint64_t>>;

  // An unfinished transfer.
  struct Pending {
    uint64_t id;
    TransferKind kind;
    std::optional<std::string> peer, tag;
    Bytes bytes;
    Duration age;
    std::string waiting_for;
  };

  // Some transfers of one engine.
  struct Group {
    Engine* engine;
    std::vector<Transfer*> transfers;
  };

  // The engine listens at once, but answers no peer until open().
  Engine(const Options& options, std::unique_ptr<Platform> platform);
  ~Engine();
  void open() { progress_.start(); }

  const Address& address() const { return address_; }
  // True in a forked child, which may call only is_open(), and must not destroy the engine.
  bool inherited() const { return generation_ != fork_generation(); }

  // Starts a transfer. `peers` has one address; a fetch uses its ticket instead, and a receive may
  // have none or several. `detached` says that the caller will return without waiting. Throws
  // kClosed, kBadValue or kLimitExceeded; any later failure is recorded in the transfer.
  void start(const TransferPtr& transfer, std::span<const std::string_view> peers, bool detached);
  // Drives the engine until the transfer is done or the deadline passes. It may return early, so
  // that the caller can handle a signal, or make the GPU tensors that it returns. It sets
  // `progressed_at` to the transfer's last progress since the first wait.
  std::shared_ptr<Outputs> wait(Transfer& transfer, Time deadline, Time& progressed_at);
  // As wait(), but returns whether any of the transfers is done. It drives the first group's
  // engine, and leaves the others to their progress threads.
  static bool wait_any(std::span<const Group> groups, Time deadline, Time& progressed_at);
  // Must be called when a caller stops waiting for a transfer that has not ended.
  void stop_waiting(Transfer& transfer);
  // Has another thread make the GPU tensors that wait() returned, if the caller cannot.
  void delegate(std::shared_ptr<Outputs> outputs);
  void cancel(const TransferPtr& transfer, Error why);
  // See Receiver for these four. The first two throw kClosed.
  void put_back(Transfer& receive, Error why);
  void match_again(const TransferPtr& receive);
  bool overtakes(const Transfer& receive);
  void collect(const Transfer& receive);
  bool fits_budget(const Incoming& message);
  // Logs why a receive could not put its message back.
  void note_kept_message(const Transfer& receive, const Error& why);
  bool is_open();
  // Has the progress thread drive the transfer from now on. `awaited` says that an event loop waits
  // for it.
  void detach(Transfer& transfer, bool awaited);
  // Blocks until the log has new events or detached transfers have ended with nobody waiting, and
  // returns the ids of those. Returns nothing once the engine is closed and every transfer has
  // ended.
  std::optional<std::vector<uint64_t>> take_unclaimed();

  Ticket publish(Payload payload);
  // After this the engine does not touch the publication's memory, and a fetch that had not read
  // its last byte fails. That holds at once only if it returns true. Otherwise a write may still be
  // landing, until wait_for_writes() has returned true.
  bool release(const Ticket& ticket);
  // Serves the fetches that have been held for this watermark or a lower one.
  void raise_watermark(const Ticket& ticket, uint64_t watermark);
  // With no publication, it waits for the writes to all.
  bool wait_for_writes(std::optional<uint64_t> publication, Time deadline);

  // The calls from here to why_overdue() are in engine_reports.cpp.
  Status status();
  // In posting order.
  std::vector<Pending> pending();
  const RegistrationCounters& registration_counters() const { return *platform_->counters; }
  // Neither of these two is known while a receive with a wildcard has no message.
  PeerPtr peer_of(const Transfer& transfer);
  std::optional<std::string> tag_of(const Transfer& transfer);
  Bytes bytes_of(const Transfer& transfer);
  std::vector<Event> take_new_events();
  // Returns the error with the recent events that may explain it.
  Error in_context(const Transfer& transfer, const Error& error);
  // Says how many bytes a transfer that timed out has moved, and what it is waiting for.
  std::string why_overdue(const Transfer& transfer);

  // Starts a transport before its first use. The wait returns nothing at the deadline, "" if the
  // transport runs, and otherwise why it failed.
  RunningTransportPtr start_transport(const TransportSpec& spec);
  std::optional<std::string> wait(const RunningTransportPtr& running, Time deadline);
  // Stops the transports, unless a link has used them, and waits for that until the deadline.
  void stop_unused_transports(Time deadline);

  // Whether a transport is still writing the transfer's tensors.
  bool waits_for_backend(const Transfer& transfer);
  // Whether all of the transfer's bytes have arrived, and only a local copy is left.
  bool is_placing(const Transfer& transfer);
  bool takes_put_back_message(const Transfer& transfer);

  // Closing has three steps, so that the wait in the middle can be interrupted. The first returns
  // false if the engine is closed already.
  bool begin_closing();
  // Returns true once every accepted send that is not best-effort has been delivered, and no peer's
  // write is landing. It sets `progressed_at` as wait() does.
  bool drain(Time deadline, Time& progressed_at);
  // Returns a description of what was not delivered, or "". A transport's read that cannot be
  // stopped may outlast the deadline; a background thread then waits for it.
  std::string finish_closing(Time deadline);

 private:
  bool poll(std::span<const epoll_event> events, Time now) override;
  std::optional<Time> prepare_to_sleep(Time now) override;
  bool progress(Progress::Lock& lock) override;
  void on_leaving() override { platform_->on_leaving(); }
  Duration event_interval() const override;
  bool copying() const override { return receiver_.copying(); }
  bool polling() const override { return transports_.scheduler.is_polling(); }
  bool needs_cores() const override { return transports_.scheduler.waits_for_threads(); }
  bool streaming() const override;
  bool awaited() const override { return transfers_.awaited > 0; }

  std::string waiting_for(const Transfer& transfer) const;
  std::string awaited_message(const Transfer& receive) const;
  std::string other_messages() const;

  void check_open() const;
  void follow_up();
  template <class Condition>
  bool drive_until(Progress::Lock& lock, Time deadline, Condition condition);
  void stop(Progress::Lock& lock);

  const unsigned generation_ = fork_generation();
  Progress progress_{*this};
  TransferTable transfers_;
  const std::unique_ptr<Platform> platform_;
  Transports transports_;
  Publications publications_;
  Receiver receiver_;
  Writes writes_{receiver_, transports_, publications_};
  std::optional<ConnectionManager> connections_;
  std::optional<pool::CacheUser> pool_{std::in_place};
  Address address_;
  Time next_trim_;
  std::string undelivered_;
  size_t undelivered_bytes_ = SIZE_MAX;  // what the links held when drain() last looked
  // What drive_until() waits for, each with the flag that ends that wait.
  std::list<std::pair<std::function<bool()>, std::atomic<bool>>> conditions_;
  bool stopped_ = false;  // no thread drives the engine any more

  enum class State { kOpen, kDraining, kByeSent, kStopping, kClosed } state_ = State::kOpen;
};

}  // namespace tx
