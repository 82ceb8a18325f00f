#include "protocol/route_selector.h"

#include "protocol/chunk_reader.h"

namespace tx {
namespace {

constexpr Duration kTrialTimeout = 15s;
// This is longer because NCCL's first communicator loads its kernels and detects the topology.
constexpr Duration kGpuTrialTimeout = 120s;
// A failed trial is repeated, because UCX may have reused a socket that a network partition broke.
// After this many failed reads, one more trial uses pushes, if the transport has them.
constexpr unsigned kTrialReads = 2;
constexpr Duration kShortestGpuPause = 1s, kLongestGpuPause = 600s;

template <class... Parts>
Error unavailable(const Parts&... why) {
  return Error(ErrorCode::kBackendUnavailable, why...);
}

}  // namespace

// Reads a known pattern over a new connection, because a route that starts may still not work. It
// is a task of its own so that it can report a failure while the failed read has yet to end.
class RouteSelector::Trial final : public Task {
 public:
  Trial(ImporterPtr importer, ReaderEndPtr end, Duration stall_timeout, Task& parent)
      : importer_(std::move(importer)),
        reader_(*this, importer_->link->transports, importer_.get(), std::move(end), {&region_},
                LeaseRequest::kTrial) {
    parent_.add(parent);
    reader_.set_stall_timeout(stall_timeout);
    reader_.take_lease(0, bytes_of(pattern_));
  }

  bool has_result = false;
  std::optional<Error> problem;

 private:
  void advance() override {
    const bool ended = reader_.advance();
    if (has_result || !(ended || reader_.failure())) return;
    if (reader_.failure()) problem = reader_.failure()->error;
    if (!problem && bytes_ != trial_bytes(pattern_))
      problem = Error(ErrorCode::kOther, "wrong bytes arrived");
    has_result = true;
    parent_.wake_all(importer_->link->transports.scheduler);
  }

  const ImporterPtr importer_;
  const TrialPattern pattern_ = random_secret();
  std::string bytes_ = std::string(trial_bytes(pattern_).size(), '\0');
  const Region region_{{bytes_.data(), bytes_.size()}};
  ChunkReader reader_;
  WaitList parent_;
};

// Makes the Choice for one path. It asks for the owner's Profile, and tries each route in turn. If
// there is no route and no fallback, it checks that the owner is alive before it says so.
class RouteSelector::Negotiation final : public Task {
 public:
  Negotiation(ImporterPtr importer, Path path) : importer_(std::move(importer)), path_(path) {}

  bool is_made() const { return stage_ == Stage::kMade; }

  Choice choice;
  WaitList waiters;

 private:
  enum class Stage { kAsking, kTrying, kChecking, kMade };

  // One attempt at one route.
  struct Attempt {
    RunningTransportPtr running;
    ReaderEndPtr end;
    std::shared_ptr<Trial> trial;
  };

  void advance() override {
    if (stage_ == Stage::kMade) return;
    if (!link_.is_open()) {
      if (attempt_.end && !attempt_.end->connection.opening()) attempt_ = {};
      return;
    }
    if (stage_ == Stage::kAsking && importer_->owner(*this)) list_routes();
    while (stage_ == Stage::kTrying) {
      if (choice.end || next_ == routes_.size()) {
        conclude();
      } else if (const auto error = error_of([&] { try_route(routes_[next_]); })) {
        skip(*error);
      } else if (!choice.end) {
        return;
      }
    }
    if (stage_ == Stage::kChecking && (!query_ || importer_->has_answered(query_, *this))) {
      stage_ = Stage::kMade;
      waiters.wake_all(link_.transports.scheduler);
    }
  }

  const Profile& owner() { return *importer_->owner(*this); }
  bool is_same_process() { return owner().process == link_.transports.profile.process; }

  void list_routes() {
    const Preferences& remote = owner().preferences;
    const std::string_view link = name_of(link_.properties.route);
    auto add = [&](const std::vector<std::string>& names) {
      for (const std::string& name : names) {
        if (!std::ranges::count(routes_, name)) routes_.push_back(name);
      }
    };
    if (path_ == kLinkPath) {
      routes_.emplace_back(kOverLink);
    } else if (path_ == kHostPath) {
      add(local_.backends(link));
      add(remote.backends(link));
      choice.may_fall_back = local_.allows(link) && remote.allows(link);
    } else if (is_same_process()) {  // NCCL cannot connect a GPU to itself
      if (!local_.gpu.empty() && !remote.gpu.empty()) routes_.emplace_back(kCudaIpc);
      choice.may_fall_back = true;
    } else {
      add(local_.gpu);
      add(remote.gpu);
      choice.may_fall_back = local_.allows_staging && remote.allows_staging;
    }
    stage_ = Stage::kTrying;
  }

  // Returns the transport to start for this route, or throws why the route is ruled out.
  TransportSpec check(const std::string& route) {
    const auto failure = selector_.failures_.find({path_, route});
    if (failure != selector_.failures_.end() && failure->second.permanent) {
      throw unavailable("a new connection did not help");
    }
    const TransportSpec spec{route, false, path_.destination};
    if (path_ == kLinkPath || (route == kCudaIpc && is_same_process())) return spec;
    const Preferences& remote = owner().preferences;
    auto allows = [&](const Preferences& one) {
      return path_ == kHostPath ? one.allows(route) : one.allows_for_gpus(route);
    };
    if (!allows(local_)) throw unavailable("this endpoint's backend setting rules it out");
    if (!allows(remote)) throw unavailable("the peer's backend setting rules it out");
    if (route == kCudaIpc && owner().machine != link_.transports.profile.machine) {
      throw unavailable("the peer is on another host");
    }
    if (path_ != kHostPath || !local_.is_automatic(route) || !remote.is_automatic(route))
      return spec;
    if (!local_.rdma_obstacle.empty()) throw unavailable(local_.rdma_obstacle);
    if (!remote.rdma_obstacle.empty()) throw unavailable("at the peer, ", remote.rdma_obstacle);
    return {route, true};
  }

  // Returns when it has to wait, or has set `choice.end`. Throws if the route does not work.
  void try_route(const std::string& route) {
    auto& [running, end, trial] = attempt_;
    if (!running) running = link_.transports.start(check(route));
    if (!running->has_started_or_failed(*this)) return;
    if (running->failure()) throw unavailable(*running->failure());

    const TransportSpec& spec = running->spec;
    const std::string& process = link_.transports.profile.process;
    if (!end) end = importer_->open(running, {route, process, path_.source, spec.rdma_only});
    if (!end->answer) return end->waiters.add(*this);
    if (!end->answer->refusal.empty()) throw unavailable("at the peer, ", end->answer->refusal);

    if (!end->connection && !end->closed) {
      Peering peer = Peering::between(process, owner().process);
      peer.direct_copy = link_.properties.direct_copy;
      peer.must_push = trials_ == kTrialReads;
      end->connection.open(*running, link_, *this,
                           [peer, address = end->answer->address](Transport& transport) {
                             return transport.connect(peer, address);
                           });
    }
    if (end->connection.opening()) return;
    if (const auto error = end->connection.error()) {
      throw unavailable("it cannot connect to the peer: ", error->what());
    }
    if (!trial && end->closed) throw unavailable(end->owner_failure);
    if (path_ == kLinkPath) return void(choice.end = std::exchange(attempt_, {}).end);

    if (!trial) {
      could_push_ = end->connection->can_fall_back_to_push && !spec.rdma_only;
      trial = std::make_shared<Trial>(importer_, end,
                                      path_ == kHostPath ? kTrialTimeout : kGpuTrialTimeout, *this);
      link_.transports.scheduler.wake(*trial);
    }
    if (!trial->has_result) return;
    if (!trial->problem) return void(choice.end = std::exchange(attempt_, {}).end);

    const Error problem = *trial->problem;
    selector_.note(path_, Event::kWarning,
                   concat("the first read over ", route, " failed: ", problem.what()));
    // A read that has timed out would only time out again, so skip to the trial with pushes.
    trials_ = std::max(trials_ + 1, problem.code() == ErrorCode::kTimeout ? kTrialReads : 0);
    if (trials_ >= kTrialReads + could_push_)
      throw unavailable("its first read failed: ", problem.what());
    importer_->close(*std::exchange(attempt_, {}).end);
    try_route(route);
  }

  void skip(const Error& error) {
    const std::string& route = routes_[next_];
    const auto earlier = selector_.failures_.find({path_, route});
    choice.skipped.emplace_back(route, earlier == selector_.failures_.end()
                                           ? error.what()
                                           : concat(earlier->second.why, "; ", error.what()));
    if (const ReaderEndPtr end = std::exchange(attempt_, {}).end) importer_->close(*end);
    trials_ = 0;
    ++next_;
  }

  bool is_named(const std::string& route) const {
    return std::ranges::count(path_ == kHostPath ? local_.host : local_.gpu, route) &&
           !local_.is_automatic(route);
  }

  void conclude() {
    if (!routes_.empty() && path_ != kLinkPath) {
      std::string text = choice.end ? "by " + routes_[next_] : "by no backend";
      Event::Level level = Event::kInfo;
      for (const auto& [route, why] : choice.skipped) {
        text += concat("; not ", route, ": ", without_full_stop(why));
        if (is_named(route) && (choice.end || choice.may_fall_back)) level = Event::kUserWarning;
      }
      selector_.note(path_, level, text);
    }
    if (!choice.end && choice.may_fall_back && path_ == kHostPath) importer_->use_link();
    // Reads from a dying owner fail before its link ends. So blame the routes only once the owner
    // has answered another Query.
    if (!choice.end && !choice.may_fall_back) query_ = importer_->query();
    stage_ = Stage::kChecking;
  }

  const ImporterPtr importer_;
  const Path path_;
  ControlLink& link_ = *importer_->link;
  RouteSelector& selector_ = importer_->routes();
  const Preferences& local_ = link_.transports.profile.preferences;

  Stage stage_ = Stage::kAsking;
  std::vector<std::string> routes_;
  size_t next_ = 0;
  Attempt attempt_;
  unsigned trials_ = 0;  // how many have failed on this route
  bool could_push_ = false;
  uint64_t query_ = 0;
};

const Choice* RouteSelector::choice(Path path, Task& task) {
  if (!importer_.link->is_open()) return nullptr;
  std::shared_ptr<Negotiation>& negotiation = negotiations_[path];
  if (!negotiation ||
      (negotiation->is_made() && negotiation->choice.end && negotiation->choice.end->closed)) {
    negotiation = std::make_shared<Negotiation>(importer_.shared_from_this(), path);
    importer_.link->transports.scheduler.wake(*negotiation);
  }
  if (negotiation->is_made()) return &negotiation->choice;
  negotiation->waiters.add(task);
  return nullptr;
}

void RouteSelector::note_success(Path path, const std::string& route) {
  if (!failures_.empty()) failures_.erase({path, route});
}

void RouteSelector::note_failure(Path path, const std::string& route, const std::string& why,
                                 bool permanent) {
  Failure& failure = failures_[{path, route}];
  failure = {why, failure.permanent || permanent};
  note(path, Event::kWarning, concat("over ", route, ", ", why));
}

void RouteSelector::reset(Path path) {
  negotiations_.erase(path);
  std::erase_if(failures_, [&](const auto& failure) { return failure.first.first == path; });
}

void RouteSelector::on_link_closed() {
  Scheduler& scheduler = importer_.link->transports.scheduler;
  for (const auto& [path, negotiation] : std::exchange(negotiations_, {})) {
    negotiation->waiters.wake_all(scheduler);
  }
}

std::string RouteSelector::why_gpu_is_staged(const Connection& connection) const {
  const bool paused = importer_.link->transports.scheduler.now() < gpu_staged_until_;
  return connection.why_gpu_is_staged.empty() && paused ? gpu_failure_
                                                        : connection.why_gpu_is_staged;
}

void RouteSelector::note_gpu_read(const std::optional<std::string>& failure) {
  gpu_pause_ = failure ? std::clamp(2 * gpu_pause_, kShortestGpuPause, kLongestGpuPause) : 0s;
  if (!failure) return;
  gpu_failure_ = *failure;
  gpu_staged_until_ = importer_.link->transports.scheduler.now() + gpu_pause_;
  importer_.link->note(
      Event::kWarning,
      concat("From ", importer_.link->properties.history->name, ": ", without_full_stop(*failure),
             ". GPU tensors go through pinned host memory for the next ", gpu_pause_ / 1s, " s."));
}

void RouteSelector::note(Path path, Event::Level level, std::string_view text) const {
  const std::string memory = path.source == kHost ? "host memory" : concat("cuda:", path.source);
  importer_.link->note(
      level, concat("From the ", memory, " of ", importer_.link->properties.history->name, ": ",
                    without_full_stop(text), "."));
}

}  // namespace tx
