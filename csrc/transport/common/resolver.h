// Looks host names up on a background thread, so that the caller does not block.
//
// getaddrinfo() cannot be interrupted, so the thread is never joined: it shares ownership of all
// that it uses, and ends when no query is left. Thread-safe.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "transport/common/socket.h"

namespace tx {

class Resolver {
 public:
  struct Query {
    uint64_t token;  // chosen by the caller, to recognise the answer
    std::string host;
    uint16_t port;
    std::vector<SocketAddress> addresses = {};
    std::string failure = {};  // why `addresses` is empty
  };

  void ask(Query query);
  // Removes and returns the queries that have been answered.
  std::list<Query> take_answers();

 private:
  struct Shared {
    std::mutex mutex;
    std::list<Query> asked;  // the thread runs while there are any, and works on the first
    std::list<Query> answered;
  };
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace tx
