// The reader's choice of routes on one link: one for host memory, and one for each pair of GPUs.
//
// Each is made on first use, and again after a failure. Of the routes that both sides allow, it
// takes the first that both can start and that reads a known pattern.
// No I/O, clock or thread. Used under the engine's lock.
#pragma once

#include "protocol/importer.h"

namespace tx {

// What a route is chosen for: from a GPU of the owner's to one of ours, or else all the rest.
struct Path {
  int source = kHost, destination = kHost;
  bool over_link = false;

  auto operator<=>(const Path&) const = default;
};
constexpr Path kHostPath{}, kLinkPath{.over_link = true};

struct Choice {
  ReaderEndPtr end;                                          // null if no route works
  bool may_fall_back = false;                                // to the next path down
  std::vector<std::pair<std::string, std::string>> skipped;  // routes, and why
};

class RouteSelector {
 public:
  explicit RouteSelector(Importer& importer) : importer_(importer) {}

  // Null while it is being made, and then the task is woken.
  const Choice* choice(Path path, Task& task);
  void note_success(Path path, const std::string& route);
  void note_failure(Path path, const std::string& route, const std::string& why, bool for_good);
  // The next transfer tries every route again.
  void start_afresh(Path path);
  void hang_up();

  // Why GPU memory is not read in place over the host path's connection; or "".
  std::string why_gpu_is_staged(const Connection& connection) const;
  // It is then staged for a while, which doubles with each such failure in a row.
  void note_gpu_read(const std::optional<std::string>& failure);

 private:
  class Selection;
  class Trial;

  struct Failure {
    std::string why;
    bool for_good;
  };

  void note(Path path, Event::Level level, std::string_view text) const;

  Importer& importer_;
  std::map<Path, std::shared_ptr<Selection>> selections_;
  std::map<std::pair<Path, std::string>, Failure> failures_;  // until a read succeeds
  std::string gpu_failure_;
  Duration gpu_pause_{};
  Time gpu_staged_until_;
};

// The text without its last full stops.
std::string_view clause(std::string_view text);

}  // namespace tx
