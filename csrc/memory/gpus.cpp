#include "memory/gpus.h"

namespace tx {
namespace {

class FenceRequest final : public Request {
 public:
  explicit FenceRequest(FencePtr fence) : fence_(std::move(fence)) {}

  bool is_polled() const override { return true; }
  bool progress(Copier&) override {
    if (fence_->passed()) finish();
    return false;
  }
  void cancel() override { finish(cancelled("wait")); }

 private:
  const FencePtr fence_;
};

}  // namespace

RequestPtr wait_for(FencePtr fence) { return std::make_shared<FenceRequest>(std::move(fence)); }

}  // namespace tx
