#include "transport/common/resolver.h"

#include "base/thread.h"

namespace tx {
namespace {

void answer(Resolver::Query& query) noexcept try {
  try {
    query.addresses = resolve(query.host, query.port);
  } catch (const Error& error) {
    query.failure = error.what();
  }
} catch (const std::bad_alloc&) {
  query.failure = "out of memory";  // short enough to need no allocation
}

}  // namespace

void Resolver::ask(Query query) {
  auto answer_all = [shared = shared_] {
    std::unique_lock lock(shared->mutex);
    while (!shared->asked.empty()) {
      Query& next = shared->asked.front();
      lock.unlock();
      answer(next);
      lock.lock();
      shared->answered.splice(shared->answered.end(), shared->asked, shared->asked.begin());
    }
  };
  std::lock_guard lock(shared_->mutex);
  if (shared_->asked.empty()) start_thread("tx-resolve", answer_all).detach();
  shared_->asked.push_back(std::move(query));
}

std::list<Resolver::Query> Resolver::take_answers() {
  std::lock_guard lock(shared_->mutex);
  return std::exchange(shared_->answered, {});
}

}  // namespace tx
