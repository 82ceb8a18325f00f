// Copies the tensors of a payload, for publish(copy=True).
//
// Used under the GIL.
#pragma once

#include "memory/pool.h"
#include "python/flatten.h"

namespace tx {

// What keeps the copies alive.
struct Snapshot {
  std::vector<pool::Block> on_host;
  References clones;                         // of whole GPU tensors
  std::vector<std::shared_ptr<void>> parts;  // of what tx.at() has picked from GPU tensors
};

// Points the payload at copies of its tensors. `originals` are its references.
Snapshot take_snapshot(Payload& payload, const References& originals);

// Waits for the streams that may be writing the payload's pinned tensors, if it has any. They then
// need no lease.
void wait_for_pinned_tensors(Payload& payload);

Error resized_during_call();

}  // namespace tx
