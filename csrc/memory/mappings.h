// Creates and inspects this process's memory mappings. Thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace tx {

// Maps whole pages, so that pinning other memory cannot pin a part of them. A forked child does not
// inherit the pages: after a copy-on-write, a pinned page could stay with the child while this
// process went on with the copy.
std::shared_ptr<std::byte> map_pages(size_t size);

// Whether the range starts in a private mapping of a file. Registering such a range copies it into
// RAM.
bool is_private_file_mapping(uintptr_t address, size_t size);

}  // namespace tx
