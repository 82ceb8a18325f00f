// The channel between two hosts: a TCP connection, read and written with scatter/gather.
#pragma once

#include <memory>

#include "transport/channel.h"
#include "transport/common/partition.h"

namespace tx {

// `socket` is connected, non-blocking, and watched edge-triggered.
std::unique_ptr<Channel> open_tcp(Fd socket, PartitionDetector::Options detection);

}  // namespace tx
