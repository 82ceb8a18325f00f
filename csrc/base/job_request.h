// Presents a copy Job as a Request. Each poll copies one slice, and the Copier's helper threads
// copy the others. Thread-safe, except that only one thread at a time calls progress().
#pragma once

#include <system_error>

#include "base/copier.h"
#include "base/request.h"

namespace tx {

class JobRequest : public Request {
 public:
  explicit JobRequest(std::shared_ptr<Job> job) : job_(std::move(job)) {}

  bool is_polled() const override { return true; }
  void cancel() override { job_->stop(); }

  bool progress(Copier& copier) override {
    if (job_->is_shareable() && !std::exchange(submitted_, true)) {
      error_of([&] { copier.submit(job_); });  // without helpers it is only slower
    }
    if (!job_->ended()) job_->work(false);
    if (!job_->ended()) return true;
    if (submitted_ && !std::exchange(forgotten_, true)) copier.forget(*job_);
    return after_last_slice();
  }

 protected:
  // Called in each poll once the job has ended, until it finishes the request or throws. Returns
  // what progress() should return.
  virtual bool after_last_slice() {
    if (job_->complete()) return finish(), true;
    throw Error(ErrorCode::kOther, job_->failure()
                                       ? std::generic_category().message(job_->failure())
                                       : "the copy was cancelled");
  }

  const std::shared_ptr<Job> job_;

 private:
  bool submitted_ = false, forgotten_ = false;
};

}  // namespace tx
