// The tasks that the Receiver starts for work that involves transports or GPUs. They are
// implemented in offer_read.cpp, upload.cpp, preparation.cpp and route_report.cpp.
//
// No I/O, clock or thread. Used under the engine's lock.
#pragma once

#include "protocol/importer.h"

namespace tx {

class StoppableTask : public Task {
 public:
  // Asks the task to end as soon as that is safe.
  virtual void stop() = 0;
  // The bytes that have arrived.
  virtual uint64_t moved() const { return 0; }
};
using StoppableTaskPtr = std::shared_ptr<StoppableTask>;

struct ReadOutcome {
  BytesByTransport bytes_by_transport = {};
  // Whether every offered tensor was read. If not, those that involve no GPU are left for the link.
  bool all = false;
  std::optional<Error> error = {};
  // Whether the destination caused the error, so that another receive might succeed.
  bool destination_failed = false;
};
// Called once, when no destination will be touched again. Until then the message's destinations
// must not change.
using OnRead = std::function<void(ReadOutcome)>;

// Reads each tensor of an offer by its route. A read that fails is tried again on a new connection,
// and then by the next route.
StoppableTaskPtr read_offer(ImporterPtr importer, uint64_t offer, const IncomingMessage& message,
                            OnRead on_read);

// Copies tensors that have arrived in host memory to their destinations on GPUs.
StoppableTaskPtr upload(Transports& transports, Uploads uploads, OnRead on_read);

// The callbacks of prepare_destination(). Neither is called after stop().
struct PreparationEvents {
  std::function<void(std::shared_ptr<Outputs>, std::optional<Error>)> on_ended;
  // Called once if the wait is long. The receiver's CUDA stream may itself be waiting for the
  // sender, as in a collective.
  std::function<void()> on_overdue;
};
// Has a receive's new GPU tensors allocated, and waits until they and `into` may be written.
StoppableTaskPtr prepare_destination(Transports& transports, TransferPtr receive,
                                     std::vector<OutputSpec> specs, PreparationEvents events);

// Chooses the routes for host memory and for each pair of GPUs that are in use. Then ends the
// transfer `probe`, with a RouteReport for each in its `report`.
void explain_routes(ImporterPtr importer, TransferPtr probe);

}  // namespace tx
