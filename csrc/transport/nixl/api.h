// The part of NIXL's C library that is called, declared here since NIXL's wheel has no header.
// tensorxfer/_system/nixl.py checks the wheel's version, as AgentConfig has no version field.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tx::nixl {

using Status = int;
using Handle = void*;  // an agent, a list, a request and so on

constexpr Status kSuccess = 0, kInProgress = 1, kNotFound = -6;
constexpr int kHostMemory = 0, kGpuMemory = 1;
constexpr int kRead = 0;

struct AgentConfig {
  bool progress_thread = true;
  bool listen_thread = false;
  int listen_port = 0;
  int locking = 0;  // none: the transport has a lock for each agent
  unsigned workers = 1;
  // Events also wake NIXL's progress thread. With 0 it would never sleep.
  uint64_t progress_pause_us = 100'000;
  uint64_t listen_pause_us = 100'000;
  bool telemetry = false;
};

// In the library, each name has the prefix nixl_capi_.
#define TX_NIXL_CALLS(X)                                                          \
  X(create_configured_agent, const char*, const AgentConfig*, Handle*)            \
  X(destroy_agent, Handle)                                                        \
  X(get_available_plugins, Handle, Handle*)                                       \
  X(string_list_size, Handle, size_t*)                                            \
  X(string_list_get, Handle, size_t, const char**)                                \
  X(destroy_string_list, Handle)                                                  \
  X(create_params, Handle*)                                                       \
  X(params_add, Handle, const char*, const char*)                                 \
  X(destroy_params, Handle)                                                       \
  X(create_backend, Handle, const char*, Handle, Handle*)                         \
  X(destroy_backend, Handle)                                                      \
  X(get_local_md, Handle, void**, size_t*)                                        \
  X(get_local_partial_md, Handle, Handle, void**, size_t*, Handle)                \
  X(load_remote_md, Handle, const void*, size_t, char**)                          \
  X(invalidate_remote_md, Handle, const char*)                                    \
  X(create_reg_dlist, int, Handle*)                                               \
  X(reg_dlist_add_desc, Handle, uintptr_t, size_t, uint64_t, const void*, size_t) \
  X(destroy_reg_dlist, Handle)                                                    \
  X(register_mem, Handle, Handle, Handle)                                         \
  X(deregister_mem, Handle, Handle, Handle)                                       \
  X(create_xfer_dlist, int, Handle*)                                              \
  X(xfer_dlist_add_desc, Handle, uintptr_t, size_t, uint64_t)                     \
  X(destroy_xfer_dlist, Handle)                                                   \
  X(create_xfer_req, Handle, int, Handle, Handle, const char*, Handle*, Handle)   \
  X(post_xfer_req, Handle, Handle, Handle)                                        \
  X(get_xfer_status, Handle, Handle)                                              \
  X(release_xfer_req, Handle, Handle)                                             \
  X(destroy_xfer_req, Handle)                                                     \
  X(gen_notif, Handle, const char*, const void*, size_t, Handle)                  \
  X(create_notif_map, Handle*)                                                    \
  X(get_notifs, Handle, Handle, Handle)                                           \
  X(notif_map_size, Handle, size_t*)                                              \
  X(notif_map_get_agent_at, Handle, size_t, const char**)                         \
  X(notif_map_get_notifs_size, Handle, const char*, size_t*)                      \
  X(notif_map_get_notif, Handle, const char*, size_t, const void**, size_t*)      \
  X(destroy_notif_map, Handle)
// clang-format on

struct Api {
#define TX_DECLARE(name, ...) Status (*name)(__VA_ARGS__);
  TX_NIXL_CALLS(TX_DECLARE)
#undef TX_DECLARE
};

}  // namespace tx::nixl
