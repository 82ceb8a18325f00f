// Chooses the routes by which a reader gets tensors from the peer of one link: one route for host
// memory, and one for each pair of GPUs.
//
// Each choice is made on first use, and again after its connection has failed. Of the routes that
// both sides allow, the selector takes the first that both can start and that passes a trial, which
// is a read of a known pattern.
//
// No I/O, clock or thread. Used under the engine's lock.
#pragma once

#include "protocol/importer.h"

namespace tx {

// What a route is chosen for. A path is either from one of the owner's GPUs to one of the reader's,
// or kHostPath for all other tensors, or kLinkPath for GPU tensors that are staged over the link.
// Tensors with no route fall back from a pair of GPUs to kHostPath, and from that to kLinkPath.
struct Path {
  int source = kHost, destination = kHost;
  bool over_link = false;

  auto operator<=>(const Path&) const = default;
};
constexpr Path kHostPath{}, kLinkPath{.over_link = true};

struct Choice {
  ReaderEndPtr end;                                          // null if no route works
  bool may_fall_back = false;                                // to the next path, if `end` is null
  std::vector<std::pair<std::string, std::string>> skipped;  // each rejected route, and why
};

class RouteSelector {
 public:
  explicit RouteSelector(Importer& importer) : importer_(importer) {}

  // Returns the choice for this path. While it is being made, returns null and will wake `task`.
  const Choice* choice(Path path, Task& task);
  // These record how a read ended. A route with a `permanent` failure is skipped until reset().
  void note_success(Path path, const std::string& route);
  void note_failure(Path path, const std::string& route, const std::string& why, bool permanent);
  // Forgets the path's choice and failures, so that the next transfer tries every route again.
  void reset(Path path);
  // Called when the link ends. Wakes the tasks that wait for a choice.
  void on_link_closed();

  // Returns why GPU memory is staged on kHostPath's connection, or "" if it is read in place.
  std::string why_gpu_is_staged(const Connection& connection) const;
  // Records how an in-place read of GPU memory on that connection ended. After a failure, GPU
  // memory is staged for a time that doubles with each consecutive failure.
  void note_gpu_read(const std::optional<std::string>& failure);

 private:
  class Negotiation;
  class Trial;

  struct Failure {
    std::string why;
    bool permanent;
  };

  void note(Path path, Event::Level level, std::string_view text) const;

  Importer& importer_;
  std::map<Path, std::shared_ptr<Negotiation>> negotiations_;
  std::map<std::pair<Path, std::string>, Failure> failures_;  // kept until a read succeeds
  std::string gpu_failure_;
  Duration gpu_pause_{};
  Time gpu_staged_until_;
};

}  // namespace tx
