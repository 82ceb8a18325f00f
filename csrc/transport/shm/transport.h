// The shm Channel, between two processes on one host: a ring in shared memory for each direction.
//
// The writer copies bytes into a ring and the reader copies them out. Large tensors usually bypass
// the rings, by the direct copy (memory/direct_copy.h). The memory is a memfd, so it needs no
// /dev/shm and vanishes with its last user. The Unix socket over which the memfd was passed stays
// open, as a doorbell that wakes a sleeping peer, to pass descriptors, and to report the peer's
// death. The peer can write anything to the shared memory, so nothing read from it is trusted. Used
// under the engine's lock.
#pragma once

#include <memory>

#include "base/fd.h"
#include "base/secret.h"
#include "transport/channel.h"

namespace tx {

// Creates the sealed memfd that holds both rings.
Fd create_shm_memory();

// The two ends pass opposite values of `dialer`. `probe_word` is the word of this side's Probe
// (memory/direct_copy.h). The channel keeps it alive, since the peer may read it at any time after
// this side has finished the handshake.
std::unique_ptr<Channel> open_shm(Fd socket, const Fd& memory, bool dialer,
                                  std::unique_ptr<const Secret> probe_word);

}  // namespace tx
