// Implements prepare_destination() of protocol/receiver_tasks.h: has a receive's new GPU tensors
// allocated, and then waits for the fences of `into` and of those tensors.
//
// No I/O, clock or thread. Used under the engine's lock.
#include "protocol/receiver_tasks.h"

namespace tx {
namespace {

constexpr Duration kStreamOverdueAfter = 1s;
// How long the caller has to make the outputs before the platform's thread is asked instead. A
// caller that is not blocked may be about to block, or may be running a signal handler.
constexpr Duration kDelegateOutputsAfter = 10ms;

class Preparation final : public StoppableTask {
 public:
  Preparation(Transports& transports, TransferPtr receive, std::vector<OutputSpec> specs,
              PreparationEvents events)
      : transports_(transports),
        receive_(std::move(receive)),
        specs_(std::move(specs)),
        events_(std::move(events)) {}

  void stop() override {
    if (receive_) receive_->outputs_wanted.reset();
    receive_.reset();
    events_ = {};
    scheduler_.cancel(request_);
  }

 private:
  void advance() override {
    if (!receive_) return;
    if (!started_) started_ = scheduler_.now();
    bool ready = true;
    const std::optional<Error> error =
        error_of([&] { ready = has_outputs() && has_passed_fences(); });
    if (ready) {
      const auto on_ended = std::move(events_.on_ended);
      stop();
      return on_ended(std::move(outputs_), error);
    }
    const Time overdue = *started_ + kStreamOverdueAfter;
    if (!std::exchange(has_timer_, true)) scheduler_.wake_at(overdue, *this);
    if (scheduler_.now() >= overdue && events_.on_overdue)
      std::exchange(events_.on_overdue, nullptr)();
  }

  bool has_outputs() {
    if (specs_.empty()) return true;
    const Time now = scheduler_.now();
    if (!outputs_ && now >= next_attempt_) ask_for_outputs();
    if (receive_->outputs_wanted && now >= delegate_at_) {
      transports_.platform.make_outputs(std::move(receive_->outputs_wanted));
    }
    if (!outputs_ || !outputs_->done()) return false;
    if (outputs_->error()) throw *outputs_->error();
    if (!outputs_->postponed) return true;
    outputs_.reset();
    scheduler_.wake_at(next_attempt_ = now + 1ms + backoff_after(now - *started_), *this);
    return false;
  }

  // A caller that is waiting makes the outputs itself, which saves waking two threads.
  void ask_for_outputs() {
    outputs_ = std::make_shared<Outputs>(specs_, receive_->output_device);
    request_ = scheduler_.track(outputs_, *this);
    if (!transports_.transfers.has_caller(*receive_))
      return transports_.platform.make_outputs(outputs_);
    receive_->outputs_wanted = outputs_;
    receive_->needs_caller = true;
    delegate_at_ = scheduler_.now() + kDelegateOutputsAfter;
    if (!std::ranges::count(transports_.transfers.blocked_on, receive_.get())) {
      scheduler_.wake_at(delegate_at_, *this);
    }
  }

  bool has_passed_fences() {
    for (const FencePtr& fence : {receive_->payload.fence, outputs_ ? outputs_->fence : nullptr}) {
      if (!fence || std::ranges::count(passed_, fence.get())) continue;
      if (awaited_ != fence.get()) request_ = scheduler_.track(wait_for(fence), *this);
      awaited_ = fence.get();
      if (!request_->done()) return false;
      if (request_->error()) throw *request_->error();
      passed_.push_back(fence.get());
    }
    return true;
  }

  Transports& transports_;
  Scheduler& scheduler_ = transports_.scheduler;
  TransferPtr receive_;  // null once this task has ended
  const std::vector<OutputSpec> specs_;
  PreparationEvents events_;

  std::optional<Time> started_;
  bool has_timer_ = false;
  Time next_attempt_, delegate_at_;
  std::shared_ptr<Outputs> outputs_;
  RequestPtr request_;
  const Fence* awaited_ = nullptr;
  std::vector<const Fence*> passed_;
};

}  // namespace

StoppableTaskPtr prepare_destination(Transports& transports, TransferPtr receive,
                                     std::vector<OutputSpec> specs, PreparationEvents events) {
  auto task = std::make_shared<Preparation>(transports, std::move(receive), std::move(specs),
                                            std::move(events));
  transports.scheduler.wake(*task);
  return task;
}

}  // namespace tx
