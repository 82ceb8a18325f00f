// The channel between two processes on one host: two rings in shared memory, one for each way.
//
// The memory is a memfd, so it needs no /dev/shm and vanishes with its last user. The Unix socket
// that carried it stays open as a doorbell for a sleeping peer, and to report the peer's death.
// The peer can write anything to the shared memory; nothing read from it is trusted.
#pragma once

#include <memory>

#include "base/fd.h"
#include "base/secret.h"
#include "transport/channel.h"

namespace tx {

Fd create_shm_memory();

// The two ends pass opposite values of `dialer`. The channel keeps the word of this side's Probe,
// since the peer may read it at any time after this side has finished the handshake.
std::unique_ptr<Channel> open_shm(Fd socket, const Fd& memory, bool dialer,
                                  std::unique_ptr<const Secret> probe_word);

}  // namespace tx
