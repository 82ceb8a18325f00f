// Looks host names up without blocking the caller. Thread-safe.
//
// getaddrinfo() cannot be interrupted, so its thread is never joined: it holds all that it uses,
// and ends when it runs out of names.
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
    uint64_t token;
    std::string host;
    uint16_t port;
    std::vector<SocketAddress> addresses = {};
    std::string failure = {};  // why there are none
  };

  void ask(Query query);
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
