// UCX, through libucp, which is loaded at run time. A failure throws kOther, with the name of the
// call and what UCX logged.
#pragma once

#include "transport/common/ucx_workers.h"

#if __has_include(<ucp/api/ucp.h>)
#define TX_HAS_UCX 1
#endif

namespace tx::ucx {

// A slow call. `settings` are UCX's variables without their prefix. Those that it does not know are
// skipped. It exists only with TX_HAS_UCX.
TransportPtr start(const std::string& library, const std::map<std::string, std::string>& settings,
                   size_t workers, uint8_t read_methods);

}  // namespace tx::ucx
