#include "protocol/control_link.h"

#include "base/job_request.h"
#include "protocol/sender.h"

namespace tx {
namespace {

Region region_of(uintptr_t address, size_t size) {
  return Region({reinterpret_cast<void*>(address), size});
}

std::vector<Region> regions_of(const std::vector<Span>& spans) {
  std::vector<Region> regions;
  for (auto [address, size] : spans) regions.push_back(region_of(address, size));
  return regions;
}

}  // namespace

// The requests for the two ends of a batch that is pushed over the link. Unlike other requests,
// they are cancelled and finished only under the engine's lock.
struct ControlLink::PushReceive final : Request {
  PushReceive(ControlLink& link, uint64_t batch, std::vector<Region> regions)
      : link(link), batch(batch), stream(std::make_shared<RegionStream>(std::move(regions))) {}

  void cancel() override { fail(cancelled("push")); }
  void fail(Error why) {
    stream->abandon();
    finish(std::move(why));
    link.expected_.erase(batch);
  }

  ControlLink& link;
  const uint64_t batch;
  const RegionStreamPtr stream;
};

struct ControlLink::PushSend final : Request {
  PushSend(ControlLink& link, uint64_t batch) : link(link), batch(batch) {}

  void cancel() override {
    if (link.sender_) link.sender_->cancel_push(batch);
    finish(cancelled("push"));
  }

  ControlLink& link;
  const uint64_t batch;
};

class ControlLink::LinkConnection final : public Connection {
 public:
  explicit LinkConnection(ControlLink& link) : link_(link) {
    host_access = Access::kDirect;
    gpu_access = Access::kNone;
    mode = link.properties.direct_copy ? Mode::kRead : Mode::kPush;
  }

  RequestPtr read(std::vector<Read> reads) override {
    std::vector<DirectCopy::Read> copies;
    for (const Read& read : reads)
      copies.push_back({region_of(read.from, read.size).view, region_of(read.to, read.size)});
    return std::make_shared<JobRequest>(
        std::make_shared<DirectCopy>(link_.properties.process, std::move(copies)));
  }

  PostedPush receive(uint64_t batch, std::vector<Span> spans) override {
    return {link_.expected_[batch] =
                std::make_shared<PushReceive>(link_, batch, regions_of(spans))};
  }

  PostedPush send(uint64_t batch, std::vector<Span> spans, std::string) override {
    auto sent = std::make_shared<PushSend>(link_, batch);
    link_.sender_->push(batch, regions_of(spans), sent);
    return {sent};
  }

 private:
  ControlLink& link_;
};

ControlLink::ControlLink(Transports& transports, Framer& framer, Sender& sender,
                         Properties properties)
    : transports(transports),
      properties(std::move(properties)),
      framer_(&framer),
      sender_(&sender) {
  ++transports.open_links;
}

void ControlLink::on_link_closed() {
  framer_ = nullptr;
  sender_ = nullptr;
  --transports.open_links;
}

void ControlLink::post(FrameType type, uint64_t id, uint64_t arg, std::string_view body) {
  if (framer_) framer_->post(type, id, arg, body.substr(0, kMaxBody));
}

void ControlLink::note(Event::Level level, std::string_view text) {
  if (framer_) transports.transfers.note(properties.history.get(), level, text);
}

std::unique_ptr<Connection> ControlLink::make_connection() {
  return std::make_unique<LinkConnection>(*this);
}

RegionStreamPtr ControlLink::sink(uint64_t batch) {
  const auto found = expected_.find(batch);
  return found == expected_.end() ? nullptr : found->second->stream;
}

void ControlLink::on_data(uint64_t batch) {
  const auto found = expected_.find(batch);
  if (found == expected_.end()) return;
  PushReceive& expected = *found->second;
  expected.moved = expected.stream->size() - expected.stream->remaining();
  if (expected.stream->remaining() == 0) expected_.extract(found).mapped()->finish();
}

void ControlLink::on_data_lost() {
  for (const auto& [batch, expected] : std::map(expected_)) {
    expected->fail(Error(ErrorCode::kOther, "a data connection was cut"));
  }
}

void ConnectionHandle::open(RunningTransport& running, ControlLink& link, Task& task, Make make) {
  if (running.spec.route == kOverLink) return adopt(link.make_connection());
  service_ = running.transport().service;
  auto work = [this, transport = running.source.transport, make = std::move(make)] {
    // The deleter holds the transport, which must outlive the connection.
    auto drop = [transport](Connection* dropped) { std::default_delete<Connection>()(dropped); };
    connection_ =
        destroyed_on(service_, std::shared_ptr<Connection>(make(*transport).release(), drop));
  };
  call_ = link.transports.scheduler.track(service_->call(std::move(work)), task);
}

void ConnectionHandle::disconnect() noexcept {
  if (connection_ && service_) {
    error_of([&] { service_->post([connection = connection_] { connection->disconnect(); }); });
  }
  connection_.reset();
}

}  // namespace tx
