// The tcp Channel, between two hosts: one TCP connection.
//
// Bytes move with sendmsg and recvmsg, straight from and into the tensors. A zero-copy send splices
// the pages into the socket instead (common/splicer.h). A PartitionDetector ends the channel if the
// peer's host stops answering. Used under the engine's lock.
#pragma once

#include <memory>

#include "transport/channel.h"
#include "transport/common/partition.h"

namespace tx {

// `socket` is connected and non-blocking, and the caller polls it edge-triggered.
std::unique_ptr<Channel> open_tcp(Fd socket, PartitionDetector::Options detection);

}  // namespace tx
