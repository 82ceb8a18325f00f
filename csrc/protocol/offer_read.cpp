// Implements read_offer() of protocol/receiver_tasks.h: reads an offer's tensors over transports.
//
// The tensors are grouped by their Path, and the groups are read one at a time, each under a lease
// of its own. If no route works for a group, it joins the group of the next path: a pair of GPUs
// falls back to kHostPath, and that to kLinkPath.
//
// No I/O, clock or thread. Used under the engine's lock.
#include "protocol/chunk_reader.h"
#include "protocol/receiver_tasks.h"
#include "protocol/route_selector.h"

namespace tx {
namespace {

constexpr unsigned kAttempts = 2;  // the second has a new connection
// Pinned host tensors take a GPU route only if they add up to this much. Fewer bytes are as quick
// through host memory, which avoids starting that route.
constexpr size_t kMinPinnedBytes = 4 * MiB;

class OfferRead final : public StoppableTask {
 public:
  OfferRead(ImporterPtr importer, uint64_t offer, const IncomingMessage& message, OnRead on_read)
      : importer_(std::move(importer)),
        offer_(offer),
        message_(message),
        tensors_(message.offered()),
        on_read_(std::move(on_read)) {}

  void stop() override {
    stopped_ = true;
    if (reader_) reader_->stop();
    transports_.scheduler.wake(*this);
  }

  uint64_t moved() const override { return moved_ + (reader_ ? reader_->moved() : 0); }

 private:
  using Cause = ChunkReader::Failure::Cause;
  using Tensor = IncomingMessage::Offered;
  using Group = std::vector<uint32_t>;  // positions in `tensors_`, in rising order

  void advance() override {
    if (!on_read_) return;
    bool ended = true;
    if (!outcome_.error) outcome_.error = error_of([&] { ended = read_groups(); });
    if (reader_ && outcome_.error) reader_->stop();
    if (!ended || (reader_ && !reader_->advance())) return;
    reader_.reset();
    importer_->decline_grant(offer_);
    std::exchange(on_read_, nullptr)(std::move(outcome_));
  }

  // Returns true once all groups are read or the task is stopped, and false if it has to wait.
  bool read_groups() {
    while (true) {
      if (reader_ && !reader_->advance()) return false;
      if (stopped_) return true;
      if (reader_) on_reader_ended();
      if (!grouped_ && !group()) return false;
      if (groups_.empty()) return true;
      // Take the last group. Pairs of GPUs sort last, so they are read before the host group that
      // they join if they have no route.
      auto& [path, group] = *groups_.rbegin();
      const Choice* choice = selector_.choice(path, *this);
      if (!choice) return false;
      choice->end ? start_reader(path, group, choice->end) : fall_back(path, *choice);
    }
  }

  static Path path_of(const Tensor& tensor) { return {tensor.source, tensor.destination->device}; }
  static bool involves_gpu(const Tensor& tensor) { return path_of(tensor) != kHostPath; }

  // As path_of(), but if one end is on a GPU, pinned host memory at the other end counts as memory
  // of the GPU that pinned it.
  static Path pinned_path_of(const Tensor& tensor) {
    const Region& to = *tensor.destination;
    if (!involves_gpu(tensor) || to.view.size <= kLargestUnregistered) return path_of(tensor);
    return {tensor.source == kHost ? tensor.source_pinned_by : tensor.source,
            to.on_gpu()            ? to.device
            : to.view.contiguous() ? to.pinned_by
                                   : kHost};
  }

  static bool joins_gpus(Path path) { return path.source != kHost && path.destination != kHost; }

  // Fills `groups_`. Returns false if it has to wait for the owner's Profile.
  bool group() {
    size_t pinned_bytes = 0;
    for (const Tensor& tensor : tensors_) {
      const bool gains = !joins_gpus(path_of(tensor)) && joins_gpus(pinned_path_of(tensor));
      pinned_bytes += gains ? tensor.destination->view.size : 0;
    }
    bool pinned_as_gpu = pinned_bytes >= kMinPinnedBytes;
    if (pinned_as_gpu) {
      const Profile *owner = importer_->owner(*this), &local = transports_.profile;
      if (!owner) return false;
      pinned_as_gpu = owner->machine == local.machine &&
                      owner->preferences.allows_for_gpus(kCudaIpc) &&
                      local.preferences.allows_for_gpus(kCudaIpc);
    }
    for (uint32_t i = 0; i < tensors_.size(); ++i) {
      if (tensors_[i].destination->view.size == 0) continue;
      const Path path = pinned_as_gpu ? pinned_path_of(tensors_[i]) : path_of(tensors_[i]);
      groups_[joins_gpus(path) ? path : kHostPath].push_back(i);
    }
    return grouped_ = outcome_.all = true;
  }

  void start_reader(Path path, const Group& group, const ReaderEndPtr& end) {
    std::vector<const Region*> destinations;
    bool any_gpu = false;
    for (uint32_t i : group) {
      destinations.push_back(tensors_[i].destination);
      any_gpu |= involves_gpu(tensors_[i]);
    }
    const bool whole = group.size() == tensors_.size();
    std::string bits(whole ? 0 : (tensors_.size() + 7) / 8, '\0');
    for (uint32_t i : whole ? std::span<const uint32_t>() : group) bits[i / 8] |= 1 << i % 8;

    const bool by_host_route = path == kHostPath && any_gpu;
    const bool stage_gpu =
        by_host_route &&
        (gpu_read_failed_ || !selector_.why_gpu_is_staged(*end->connection.get()).empty());
    gpu_in_place_ = by_host_route && !stage_gpu && end->connection->gpu_access != Access::kNone;
    route_ = &end->running->spec.route;
    reader_.emplace(*this, transports_, importer_.get(), end, std::move(destinations),
                    (whole ? uint64_t(LeaseRequest::kWhole) : 0) |
                        (stage_gpu ? uint64_t(LeaseRequest::kStageGpu) : 0));
    size_t position = 0;
    for (uint32_t i : group) {
      if (tensors_[i].layout) reader_->add_layout(position, *tensors_[i].layout);
      position += tensors_[i].destination->view.size;
    }
    reader_->take_lease(offer_, bits);
  }

  void on_reader_ended() {
    const std::optional<ChunkReader::Failure> failure = reader_->failure();
    const std::string route = *route_;
    if (!failure) moved_ += reader_->moved();
    reader_.reset();
    const auto& [path, group] = *groups_.rbegin();
    if (!failure) {
      selector_.note_success(path, route);
      if (gpu_in_place_) selector_.note_gpu_read(std::nullopt);
      if (path != kLinkPath) count_bytes(route, group);
      groups_.erase(std::prev(groups_.end()));
      return attempts_.clear();
    }
    if (failure->cause == Cause::kAnotherRead) return;
    if (failure->cause == Cause::kDestination) {
      outcome_.destination_failed = true;
      throw failure->error;
    }
    const std::string why = describe(*failure, group);
    if (path == kLinkPath) importer_->link->properties.direct_copy = false;
    if (gpu_in_place_) {
      gpu_read_failed_ = true;
      selector_.note_gpu_read(why);
    } else {
      selector_.note_failure(path, route, why, ++attempts_[route] >= kAttempts);
    }
  }

  void count_bytes(const std::string& route, const Group& group) {
    BytesByTransport& bytes_by_transport = outcome_.bytes_by_transport;
    auto entry = std::ranges::find(bytes_by_transport, route, &BytesByTransport::value_type::first);
    if (entry == bytes_by_transport.end()) entry = bytes_by_transport.emplace(entry, route, 0);
    for (uint32_t i : group) entry->second += tensors_[i].destination->view.size;
  }

  // Moves a group that has no route to the next path, or throws if that is not allowed.
  void fall_back(Path path, const Choice& choice) {
    Group group = std::move(groups_.extract(path).mapped());
    attempts_.clear();
    const bool only_pinned = joins_gpus(path) && std::ranges::none_of(group, [&](uint32_t i) {
                               return joins_gpus(path_of(tensors_[i]));
                             });
    if (!choice.may_fall_back && !only_pinned) {
      std::string text =
          concat("No backend can read from ", importer_->link->properties.history->name, ".");
      for (const auto& [route, why] : choice.skipped)
        text += concat(" ", route, ": ", without_full_stop(why), ".");
      selector_.reset(path);
      throw Error(ErrorCode::kBackendUnavailable, text);
    }
    if (path == kHostPath) {
      outcome_.all = false;
      std::erase_if(group, [&](uint32_t i) { return !tensors_[i].needs_lease; });
    }
    if (group.empty()) return;
    Group& next = groups_[path == kHostPath ? kLinkPath : kHostPath];
    std::ranges::copy(group, std::back_inserter(next));
    std::ranges::sort(next);
  }

  std::string describe(const ChunkReader::Failure& failure, const Group& group) const {
    std::vector<uint32_t> affected;
    size_t end = 0;
    for (uint32_t i : group) {
      const size_t start = std::exchange(end, end + tensors_[i].destination->view.size);
      if (start < failure.end && failure.start < end) affected.push_back(i);
    }
    return concat("reading value",
                  affected.empty() ? "" : message_.path_of(tensors_[affected.front()].index),
                  affected.size() > 1 ? concat(" and ", affected.size() - 1, " more") : "",
                  " failed: ", failure.error.what());
  }

  const ImporterPtr importer_;
  Transports& transports_ = importer_->link->transports;
  RouteSelector& selector_ = importer_->routes();
  const uint64_t offer_;
  const IncomingMessage& message_;
  const std::vector<Tensor> tensors_;
  OnRead on_read_;

  bool grouped_ = false, stopped_ = false;
  std::map<Path, Group> groups_;  // the groups that are still to be read
  uint64_t moved_ = 0;            // the bytes of the groups that have been read
  std::optional<ChunkReader> reader_;
  const std::string* route_ = nullptr;  // the route that `reader_` uses
  bool gpu_in_place_ = false, gpu_read_failed_ = false;
  std::map<std::string, unsigned> attempts_;  // the current group's failures, by route
  ReadOutcome outcome_;
};

}  // namespace

StoppableTaskPtr read_offer(ImporterPtr importer, uint64_t offer, const IncomingMessage& message,
                            OnRead on_read) {
  Scheduler& scheduler = importer->link->transports.scheduler;
  auto read = std::make_shared<OfferRead>(std::move(importer), offer, message, std::move(on_read));
  scheduler.wake(*read);
  return read;
}

}  // namespace tx
