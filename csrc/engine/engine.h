// An endpoint, below Python. Every method is thread-safe, and none needs the GIL.
// Only wait(), drain(), finish_closing() and take_unclaimed() block.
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

  // It listens at once, but answers nobody until open().
  Engine(const Options& options, std::unique_ptr<Platform> platform);
  ~Engine();
  void open() { progress_.start(); }

  const Address& address() const { return address_; }
  // True in a forked child, which must call nothing else but is_open(), nor destroy the engine.
  bool inherited() const { return generation_ != fork_generation(); }

  // `peer` is an address; a fetch goes by its ticket, and a receive may have none.
  // Throws kClosed, kBadValue or kLimitExceeded; any later failure is the transfer's.
  void start(const TransferPtr& transfer, std::optional<std::string_view> peer, bool detached);
  // May return early, so that the caller can handle a signal, or make the outputs that it returns.
  // `progressed_at` is set as TransferTable::follow() says, from the first wait until
  // stop_waiting().
  std::shared_ptr<Outputs> wait(Transfer& transfer, Time deadline, Time& progressed_at);
  // For a transfer that has not ended, when its caller stops waiting for it.
  void stop_waiting(Transfer& transfer);
  // For outputs that the caller cannot make on its own thread.
  void delegate(std::shared_ptr<Outputs> outputs);
  void cancel(const TransferPtr& transfer, Error why);
  // See Inbox for these four. The first two throw kClosed.
  void put_back(Transfer& receive, Error why);
  void match_again(const TransferPtr& receive);
  bool overtakes(const Transfer& receive);
  void collect(const Transfer& receive);
  // Logs why a receive could not give up its message.
  void note_kept_message(const Transfer& receive, const Error& why);
  bool is_open();
  // The caller will not wait, but wants the transfer to go on at full speed.
  void detach(Transfer& transfer, bool awaited);
  // Blocks until detached transfers have ended with nobody waiting, or there is news for the log.
  // Returns nothing once it is closed, and all have.
  std::optional<std::vector<uint64_t>> take_unclaimed();

  Ticket publish(Payload payload);
  // Afterwards the engine does not touch the publication's memory, and no fetch of it succeeds
  // that had not read its last byte.
  void release(const Ticket& ticket);

  Status status();
  const RegistrationCounters& registration_counters() const { return *platform_->counters; }
  PeerPtr peer_of(const Transfer& transfer);
  std::vector<Event> take_new_events();
  // The error, followed by the recent events that bear on it.
  Error in_context(const Transfer& transfer, const Error& error);
  // How many bytes an overdue transfer has moved, and what it is waiting for.
  std::string why_overdue(const Transfer& transfer);

  // Starts a transport ahead of its first use. The wait gives nothing at the deadline, and
  // otherwise why it has failed, or "".
  RunningTransportPtr start_transport(const TransportSpec& spec);
  std::optional<std::string> wait(const RunningTransportPtr& running, Time deadline);
  // Stops the transports, unless a link has used them, and waits for that until the deadline.
  void stop_unused_transports(Time deadline);
  bool waits_for_backend(const Transfer& transfer);
  // Whether all its bytes are here, and only a local copy is left.
  bool is_placing(const Transfer& transfer);
  bool takes_put_back_message(const Transfer& transfer);

  // Closing has three steps, so that the wait in the middle can be interrupted.
  // The first returns false if it is closed already.
  bool begin_closing();
  // True once all that was accepted has been delivered. It sets `progressed_at` as wait() does.
  bool drain(Time deadline, Time& progressed_at);
  // Returns what was not delivered, in words; or "". A read that cannot be stopped outlasts the
  // deadline, and so does its transfer: a thread then finishes in the background.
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
  std::optional<ConnectionManager> connections_;
  std::optional<pool::CacheUser> pool_{std::in_place};
  Address address_;
  Time next_trim_;
  std::string undelivered_;
  size_t undelivered_bytes_ = SIZE_MAX;  // on the links, when drain() last looked
  // What drive_until() waits for, each with the flag that ends that wait.
  std::list<std::pair<std::function<bool()>, std::atomic<bool>>> conditions_;
  bool stopped_ = false;  // nobody drives it any more

  enum class State { kOpen, kDraining, kByeSent, kStopping, kClosed } state_ = State::kOpen;
};

}  // namespace tx
