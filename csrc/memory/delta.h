// The loops behind exact deltas: finding the words in which two buffers differ, encoding the
// changed words of a chunk, and applying them.
//
// A word is 2 bytes, whatever the dtype. A mask has one bit for each word of a buffer, in
// little-endian bit order. A delta is a list of 32-bit entries: the low half counts the words that
// are skipped since the previous entry, and the high half is the next word's new value. Sizes and
// bounds are checked, and a bad one throws kBadValue. Nothing here has shared state.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace tx::delta {

constexpr size_t kWordBytes = 2;
constexpr size_t kBytesPerMaskByte = 8 * kWordBytes;
constexpr size_t kBlockBytes = 64;  // buffers are compared in whole blocks of this size

// Part of the buffer that a mask describes: `rows` runs of `width` bytes, `pitch` bytes apart.
struct Span {
  int64_t start, pitch, rows, width;
};

// Sets the bit of each word that differs, and clears the others.
void find_changes(std::span<const uint8_t> before, std::span<const uint8_t> after,
                  std::span<uint8_t> mask);

// `packed` holds the new bytes of the spans' runs, in order. Writes an entry for each of its words
// that has a byte in a changed word of the mask, and entries for unchanged words where a gap is too
// long for one entry. Returns their number, or nothing if they do not fit.
std::optional<size_t> encode(std::span<const uint8_t> mask, std::span<const Span> spans,
                             std::span<const uint8_t> packed, std::span<uint32_t> entries);

// Returns false, and writes nothing, if an entry lies outside the chunk.
bool apply(std::span<const uint32_t> entries, std::span<uint8_t> chunk);

}  // namespace tx::delta
