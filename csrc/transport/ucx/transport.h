// The ucx Transport, which moves bytes with UCX's one-sided reads.
//
// libucp is loaded at run time. Memory is registered with ucp_mem_map, a remote key is a packed
// rkey, and each read is a ucp_get_nbx. Where UCX has no true one-sided read, the owner pushes the
// bytes as eager active messages. common/ucx_workers.h has the parts that nixl shares.
//
// A failure throws kOther, with the name of the call and what UCX logged. A thread of the
// transport's own drives the workers between reads. Otherwise the thread rules are those of
// transport/transport.h.
#pragma once

#include "transport/common/ucx_workers.h"

#if __has_include(<ucp/api/ucp.h>)
#define TX_HAS_UCX 1
#endif

namespace tx::ucx {

// Starts the transport. A slow call, which is defined only with TX_HAS_UCX. `library` is the path
// of libucp. `settings` are UCX's variables without their prefix, and any that UCX does not know
// are skipped. `read_methods` is a set of ReadMethod bits.
TransportPtr start(const std::string& library, const std::map<std::string, std::string>& settings,
                   size_t workers, uint8_t read_methods);

}  // namespace tx::ucx
