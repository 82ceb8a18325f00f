// The process's memory mappings. Thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace tx {

// Whole pages, which no other party's pin can cover in part. A forked child does not get them: if
// it did, a pinned page could stay with the child while this process went on with a copy.
std::shared_ptr<std::byte> map_pages(size_t size);

// Whether the range starts in a private mapping of a file. Registering one copies it into RAM.
bool is_private_file_mapping(uintptr_t address, size_t size);

}  // namespace tx
