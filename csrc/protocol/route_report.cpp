// Implements explain_routes() of protocol/receiver_tasks.h, which reports the routes that a link
// would use.
//
// No I/O, clock or thread. Used under the engine's lock.
#include "protocol/receiver_tasks.h"
#include "protocol/route_selector.h"

namespace tx {
namespace {

class RouteReporter final : public Task {
 public:
  RouteReporter(ImporterPtr importer, TransferPtr probe)
      : importer_(std::move(importer)), probe_(std::move(probe)) {}

  // Keeps this task alive until it ends, since nothing else holds it while it waits.
  std::shared_ptr<Task> self;

 private:
  void advance() override {
    TransferTable& transfers = link_.transports.transfers;
    if (!probe_->done && !link_.is_open()) {
      transfers.fail(*probe_, Error(ErrorCode::kPeerLost,
                                    "The connection ended before its route was chosen."));
    }
    if (!probe_->done && gather()) transfers.succeed(*probe_, {link_.properties.route});
    if (probe_->done) self.reset();
  }

  // Adds a report for each path. Returns false if it has to wait.
  bool gather() {
    if (!importer_->has_answered(query_, *this)) return false;
    if (paths_.empty()) {
      paths_.push_back(kHostPath);
      for (int source : importer_->owner(*this)->gpus) {
        for (int destination : link_.transports.platform.gpus().in_use()) {
          paths_.push_back({source, destination});
        }
      }
    }
    std::vector<RouteReport>& reports = probe_->report.routes;
    while (reports.size() < paths_.size()) {
      const Path path = paths_[reports.size()];
      const Choice* choice = importer_->routes().choice(path, *this);
      if (!choice) return false;
      reports.push_back(report_on(path, *choice));
    }
    return true;
  }

  RouteReport report_on(Path path, const Choice& choice) const {
    RouteReport report{
        .source = path.source, .destination = path.destination, .skipped = choice.skipped};
    report.unroutable = !choice.end && !choice.may_fall_back;
    if (!choice.end) return report;
    const Transport& transport = choice.end->running->transport();
    const Connection& connection = *choice.end->connection.get();
    const bool leaves_device_out = !connection.why_not_rdma.empty();
    report.route = choice.end->running->spec.route;
    report.device = leaves_device_out ? "" : transport.device_name;
    report.peer_device = choice.end->answer->device;
    report.why_not_rdma = leaves_device_out ? connection.why_not_rdma : transport.why_not_rdma;
    report.why_gpu_is_staged = importer_->routes().why_gpu_is_staged(connection);
    return report;
  }

  const ImporterPtr importer_;
  ControlLink& link_ = *importer_->link;
  const TransferPtr probe_;
  const uint64_t query_ = importer_->query();
  std::vector<Path> paths_;
};

}  // namespace

void explain_routes(ImporterPtr importer, TransferPtr probe) {
  Scheduler& scheduler = importer->link->transports.scheduler;
  auto task = std::make_shared<RouteReporter>(std::move(importer), std::move(probe));
  scheduler.wake(*(task->self = task));
}

}  // namespace tx
