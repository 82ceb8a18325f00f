#include "protocol/exporter.h"

#include "protocol/lease.h"

namespace tx {
namespace {

constexpr size_t kMaxOwnerEnds = 1024;  // one for each pair of GPUs, at most
constexpr size_t kMaxLeases = 1 << 21;  // more than an endpoint can have offers

// Returns the device that all the regions are on, or nothing if they are on several.
std::optional<int> common_device(const std::vector<Region>& regions) {
  const int device = regions.front().device;
  const bool common =
      std::ranges::all_of(regions, [&](const Region& one) { return one.device == device; });
  return common ? std::optional(device) : std::nullopt;
}

}  // namespace

OwnerEnd::OwnerEnd(std::shared_ptr<Exporter> exporter, uint64_t number, const OpenRequest& request)
    : number(number),
      exporter_(std::move(exporter)),
      peering_(Peering::between(exporter_->link->transports.profile.process, request.process)) {
  const auto error =
      error_of([&] { running = exporter_->link->transports.start(exporter_->check(request)); });
  if (error) refusal_ = error->what();
}

void OwnerEnd::advance() {
  if (connection.opening()) return;
  if (closed_) return connection.disconnect();
  if (answered_) return;
  if (!running) return answer({.refusal = refusal_});
  if (!running->has_started_or_failed(*this)) return;
  if (running->failure()) return answer({.refusal = *running->failure()});
  if (!connection) {
    connection.open(*running, *exporter_->link, *this,
                    [peer = peering_](Transport& transport) { return transport.accept(peer); });
    if (connection.opening()) return;
  }
  if (const auto error = connection.error()) return answer({.refusal = error->what()});
  answer({.address = connection->address, .device = running->transport().device_name});
}

void OwnerEnd::answer(const OpenAnswer& answer) {
  exporter_->link->post(FrameType::kOpened, number, 0, answer.encode());
  answered_ = true;
  if (!answer.refusal.empty()) close();
}

void OwnerEnd::send_key(const Registration& registration) {
  if (keys_.contains(registration.serial)) return;
  running->revoke_ended_keys();  // the new key may cover the address of an ended one
  running->note_key_sent(registration.serial,
                         std::static_pointer_cast<OwnerEnd>(shared_from_this()));
  exporter_->link->post(FrameType::kKey, number, registration.serial, registration.key);
  keys_.insert(registration.serial);
}

void OwnerEnd::revoke(uint64_t serial) {
  if (keys_.erase(serial)) exporter_->link->post(FrameType::kRevoke, number, serial);
}

void OwnerEnd::fail(const std::string& why) {
  if (!failure.empty()) return;
  failure = why;
  exporter_->link->post(FrameType::kFailed, number, 0, why);
  close();
}

void OwnerEnd::close() {
  closed_ = true;
  keys_.clear();
  exporter_->link->transports.scheduler.wake(*this);
  exporter_->wake_leases_on(*this);
}

void OwnerEnd::reclaim() {
  reclaimed = true;
  fail("the read kept others waiting for a bounce buffer, and no more can be made");
  exporter_->wake_leases_on(*this);
}

void Exporter::handle(const Frame& frame, std::string_view body, const OutgoingMessage* offer) {
  Transports& transports = link->transports;
  const LeaseId id{frame.id, frame.arg};
  if (frame.type == FrameType::kQuery) {
    Profile profile = transports.profile;
    profile.gpus = transports.platform.gpus().in_use();
    link->post(FrameType::kProfile, frame.id, 0, profile.encode());
  } else if (frame.type == FrameType::kOpen) {
    require(!ends_.contains(frame.id) && ends_.size() < kMaxOwnerEnds, "a connection out of turn");
    auto end = std::make_shared<OwnerEnd>(shared_from_this(), frame.id, OpenRequest::decode(body));
    transports.scheduler.wake(*(ends_[frame.id] = end));
  } else if (frame.type == FrameType::kClose) {
    if (auto end = ends_.extract(frame.id)) end.mapped()->close();
  } else if (frame.type == FrameType::kLease) {
    on_lease(id, body, offer);
  } else if (auto found = leases_.find(id); found != leases_.end()) {
    found->second->handle(frame.type, body);
  }
}

TransportSpec Exporter::check(const OpenRequest& request) const {
  auto refusal = [](const auto&... why) { return Error(ErrorCode::kBackendUnavailable, why...); };
  const Profile& profile = link->transports.profile;
  const Preferences& preferences = profile.preferences;
  const std::string& route = request.route;
  const bool restricted = preferences.is_automatic(route) && link->properties.opened_by_ticket;
  if (route == kOverLink) return {route};
  if (route == kCudaIpc || route == kNccl) {
    const bool to_itself = route == kCudaIpc && request.process == profile.process;
    if (!preferences.allows_for_gpus(route) && !to_itself) {
      throw refusal("its backend setting rules it out");
    }
    if (!std::ranges::count(link->transports.platform.gpus().in_use(), request.device)) {
      throw refusal("cuda:", request.device, " is not in use");
    }
    // A CUDA IPC handle exposes a whole allocation, whereas a ticket permits only one fetch.
    if (restricted && link->properties.route != LinkRoute::kShm) {
      throw refusal(
          "under \"auto\", the owner serves tickets with it only over an shm link; "
          "name it in the owner's backend setting");
    }
    return {route, false, request.device};
  }
  if (!std::ranges::count(preferences.backends(), route)) {
    throw refusal("its backend setting rules it out");
  }
  // Without RDMA a backend may let a peer read any address.
  if (restricted && !preferences.rdma_obstacle.empty()) {
    throw refusal(preferences.rdma_obstacle,
                  ", and \"auto\" serves tickets with it only over RDMA; name it");
  }
  return {route, request.rdma_only || restricted};
}

void Exporter::on_lease(LeaseId id, std::string_view body, const OutgoingMessage* offer) {
  Reader in(body);
  const auto request = in.get<LeaseRequest>();
  const auto end = ends_.find(request.connection);
  require(end != ends_.end() && id.second != kGrantedLease && !leases_.contains(id) &&
              leases_.size() < kMaxLeases,
          "a lease out of turn");
  // Ignore the request if the connection has failed or the offer has been withdrawn. The frame that
  // says so is on its way to the reader.
  if (!end->second->is_usable() || !(offer || (request.flags & LeaseRequest::kTrial))) return;

  Lease::Tensors tensors;
  if (request.flags & LeaseRequest::kTrial) {
    auto bytes = std::make_shared<std::string>(trial_bytes(in.get<TrialPattern>()));
    tensors = {{Region({bytes->data(), bytes->size()})}, bytes, nullptr};
  } else {
    const bool whole = request.flags & LeaseRequest::kWhole;
    tensors = {whole ? offer->offered() : offer->offered(in.rest()), offer->keep_alive(),
               offer->fence()};
    require(!tensors.regions.empty(), "an empty lease");
    if (const auto device = common_device(tensors.regions)) {
      const bool staged = (request.flags & LeaseRequest::kStageGpu) && *device != kHost;
      const bool repeatable = whole && !staged && !(request.flags & LeaseRequest::kPushed);
      last_used_[*device] = repeatable ? end->second : nullptr;
    }
  }
  auto lease = std::make_shared<Lease>(shared_from_this(), id, end->second, std::move(tensors),
                                       request.flags);
  link->transports.scheduler.wake(*(leases_[id] = lease));
}

bool Exporter::grant(uint64_t id, const OutgoingMessage& offer) {
  const LeaseId lease_id{id, kGrantedLease};
  if (last_used_.empty() || leases_.contains(lease_id)) return false;
  Lease::Tensors tensors{offer.offered(), offer.keep_alive(), offer.fence()};
  const auto device = common_device(tensors.regions);
  const auto last = device ? last_used_.find(*device) : last_used_.end();
  const std::shared_ptr<OwnerEnd> end = last == last_used_.end() ? nullptr : last->second.lock();
  if (!end || !end->is_usable()) return false;
  auto lease = std::make_shared<Lease>(shared_from_this(), lease_id, end, std::move(tensors), 0);
  if (!lease->grant()) return false;
  leases_.emplace(lease_id, std::move(lease));
  return true;
}

void Exporter::withdraw(uint64_t offer) {
  for (auto next = leases_.lower_bound({offer, 0});
       next != leases_.end() && next->first.first == offer; ++next) {
    next->second->withdraw();
  }
}

void Exporter::on_link_closed() {
  for (const auto& [id, lease] : std::exchange(leases_, {})) lease->linger();
  for (const auto& [number, end] : std::exchange(ends_, {})) end->close();
}

void Exporter::wake_leases_on(const OwnerEnd& end) {
  for (const auto& [id, lease] : leases_) {
    if (lease->uses(end)) link->transports.scheduler.wake(*lease);
  }
}

}  // namespace tx
