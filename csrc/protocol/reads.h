// The receiver's work that takes transports or GPUs, as tasks that the inbox starts.
// No I/O, clock or thread. Used under the engine's lock.
#pragma once

#include "protocol/importer.h"

namespace tx {

class StoppableTask : public Task {
 public:
  // It then ends as soon as that is safe.
  virtual void stop() = 0;
  // The bytes that have arrived.
  virtual uint64_t moved() const { return 0; }
};
using StoppableTaskPtr = std::shared_ptr<StoppableTask>;

struct ReadOutcome {
  BytesByBackend bytes_by_backend = {};
  bool all = false;  // or it has left the link those tensors that involve no GPU
  std::optional<Error> error = {};
  bool blames_receive = false;  // another receive might succeed
};
// It is called once, when no destination will be touched again. Until then the message's landing
// must stay as it is.
using OnRead = std::function<void(ReadOutcome)>;

// Reads each tensor of an offer by its route. A read that fails is tried again on a new connection,
// and then by the next route.
StoppableTaskPtr read_offer(ImporterPtr importer, uint64_t offer, const IncomingMessage& message,
                            OnRead on_read);

// Copies tensors from where they have landed on the host to GPUs.
StoppableTaskPtr upload(Transports& transports, Uploads uploads, OnRead on_read);

// Has a receive's new GPU tensors made, and waits until they and `into` may be written.
struct PreparationEvents {
  std::function<void(std::shared_ptr<Outputs>, std::optional<Error>)> on_ended;
  // The receiver's stream may be waiting for the sender, as in a collective.
  std::function<void()> on_overdue;
};
// After stop() there is no event.
StoppableTaskPtr prepare_destination(Transports& transports, TransferPtr receive,
                                     std::vector<OutputSpec> specs, PreparationEvents events);

// Chooses the routes for host memory and for each pair of GPUs that are in use, and ends the
// transfer with an account of them.
void explain_routes(ImporterPtr importer, TransferPtr connect);

}  // namespace tx
