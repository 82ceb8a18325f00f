#include "memory/delta.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/error.h"

namespace tx::delta {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kLongestGap = 0xffff;
constexpr size_t kGroupWords = 64;  // a mask is read in groups of this many bits

void compare_portably(const uint8_t* before, const uint8_t* after, uint8_t* mask, size_t size) {
  // Returns a bit for each of the four words at an offset.
  auto changed = [&](size_t at) {
    constexpr uint64_t kLowBits = 0x7fff'7fff'7fff'7fff;
    constexpr uint64_t kGatherTopBits = 0x0000'2000'4000'8001;  // moves them to bits 60 to 63
    uint64_t a, b;
    std::memcpy(&a, before + at, sizeof a);
    std::memcpy(&b, after + at, sizeof b);
    const uint64_t top_bits = ((((a ^ b) & kLowBits) + kLowBits) | (a ^ b)) & ~kLowBits;
    return top_bits * kGatherTopBits >> 60;
  };
  for (size_t at = 0; at < size; at += kBytesPerMaskByte) {
    *mask++ = changed(at) | changed(at + sizeof(uint64_t)) << 4;
  }
}

#if defined(__x86_64__)
[[gnu::target("avx2")]] __m256i equal_words(const uint8_t* a, const uint8_t* b) {
  return _mm256_cmpeq_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(a)),
                            _mm256_loadu_si256(reinterpret_cast<const __m256i*>(b)));
}

[[gnu::target("avx2")]] void compare_with_avx2(const uint8_t* before, const uint8_t* after,
                                               uint8_t* mask, size_t size) {
  for (size_t at = 0; at < size; at += kBlockBytes) {
    const size_t half = at + sizeof(__m256i);
    // The pack interleaves the 128-bit lanes of its operands, and the permutation undoes that.
    const __m256i equal = _mm256_packs_epi16(equal_words(before + at, after + at),
                                             equal_words(before + half, after + half));
    const uint32_t bits =
        ~_mm256_movemask_epi8(_mm256_permute4x64_epi64(equal, _MM_SHUFFLE(3, 1, 2, 0)));
    std::memcpy(mask + at / kBytesPerMaskByte, &bits, sizeof bits);
  }
}
#endif

void check_spans(std::span<const Span> spans, size_t buffer_size, size_t packed_size) {
  using Wide = __int128;  // holds the product of any two fields
  Wide total = 0;
  for (const auto& [start, pitch, rows, width] : spans) {
    const bool is_negative = start < 0 || pitch < 0 || rows < 0 || width < 0;
    if (is_negative || (rows && width && start + Wide(rows - 1) * pitch + width > buffer_size)) {
      throw Error(ErrorCode::kBadValue, "The span (", start, ", ", pitch, ", ", rows, ", ", width,
                  ") lies outside the ", buffer_size, " bytes that the mask describes.");
    }
    if ((total += Wide(rows) * width) > packed_size) break;
  }
  if (total != packed_size) {
    throw Error(ErrorCode::kBadValue, "The spans do not add up to the ", packed_size,
                " packed bytes.");
  }
}

// Calls visit(begin, end) with the byte range of each run, until it returns false. Returns whether
// it never did.
template <class Visit>
[[gnu::always_inline]] inline bool for_each_run(std::span<const Span> spans, Visit visit) {
  for (auto [start, pitch, rows, width] : spans) {
    if (!rows || !width) continue;
    if (pitch == width) width *= std::exchange(rows, 1);
    for (int64_t row = 0; row < rows; ++row) {
      if (!visit(start + row * pitch, start + row * pitch + width)) return false;
    }
  }
  return true;
}

// Calls visit(word, bits) for the groups of the mask that hold the words from `begin` to `end`,
// until it returns false. Bit 0 stands for `word`, and the bits outside the range are clear.
template <class Visit>
[[gnu::always_inline]] inline bool for_each_group(std::span<const uint8_t> mask, size_t begin,
                                                  size_t end, Visit visit) {
  uint64_t in_range = ~uint64_t(0) << begin % kGroupWords;
  for (size_t word = begin - begin % kGroupWords; word < end; word += kGroupWords) {
    uint64_t bits = 0;
    if (const size_t left = mask.size() - word / 8; left >= sizeof bits) {
      std::memcpy(&bits, &mask[word / 8], sizeof bits);
    } else {
      for (size_t i = 0; i < left; ++i) bits |= uint64_t(mask[word / 8 + i]) << 8 * i;
    }
    if (end - word < kGroupWords) in_range &= (uint64_t(1) << (end - word)) - 1;
    if (!visit(word, bits & std::exchange(in_range, ~uint64_t(0)))) return false;
  }
  return true;
}

// Each changed word that lies wholly inside a run needs an entry of its own, so counting those
// rules a delta out without reading the packed bytes.
[[gnu::always_inline]] inline bool may_fit(std::span<const uint8_t> mask,
                                           std::span<const Span> spans, size_t limit) {
  size_t count = 0;
  return for_each_run(spans, [&](size_t begin, size_t end) __attribute__((always_inline)) {
    return for_each_group(mask, (begin + 1) / kWordBytes, end / kWordBytes,
                          [&](size_t, uint64_t bits) __attribute__((always_inline)) {
                            return (count += __builtin_popcountll(bits)) <= limit;
                          });
  });
}

#if defined(__x86_64__)
[[gnu::target("popcnt")]] bool may_fit_with_popcnt(std::span<const uint8_t> mask,
                                                   std::span<const Span> spans, size_t limit) {
  return may_fit(mask, spans, limit);
}
#endif

bool may_fit_on_this_cpu(std::span<const uint8_t> mask, std::span<const Span> spans, size_t limit) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("popcnt")) return may_fit_with_popcnt(mask, spans, limit);
#endif
  return may_fit(mask, spans, limit);
}

// Writes the low halves of entries.
class GapWriter {
 public:
  explicit GapWriter(std::span<uint32_t> entries) : entries_(entries) {}

  // Adds the entry of a word unless it has one. Returns false if the entries are full.
  bool add(size_t word) {
    while (next_ <= word) {
      if (count_ == entries_.size()) return false;
      const size_t gap = std::min(word - next_, kLongestGap);
      entries_[count_++] = gap;
      next_ += gap + 1;
    }
    return true;
  }
  size_t count() const { return count_; }

 private:
  const std::span<uint32_t> entries_;
  size_t count_ = 0;
  size_t next_ = 0;  // the word after that of the last entry
};

// Writes the high halves. In a pass of its own, with no branch to mispredict, the cache misses
// overlap.
void add_values(std::span<uint32_t> entries, std::span<const uint8_t> packed) {
  size_t at = 0;
  for (uint32_t& entry : entries) {
    uint16_t value = 0;
    at += (entry & kLongestGap) * kWordBytes;
    if (at + 1 < packed.size()) {
      std::memcpy(&value, &packed[at], sizeof value);
    } else if (at < packed.size()) {
      value = packed[at];
    }
    entry |= uint32_t(value) << 16;
    at += kWordBytes;
  }
}

}  // namespace

void find_changes(std::span<const uint8_t> before, std::span<const uint8_t> after,
                  std::span<uint8_t> mask) {
  const size_t size = before.size();
  if (size % kBlockBytes || after.size() != size || mask.size() != size / kBytesPerMaskByte) {
    throw Error(ErrorCode::kBadValue, "Buffers of ", size, " and ", after.size(),
                " bytes cannot be compared into a mask of ", mask.size(),
                ". They need one size, a multiple of ", kBlockBytes, " and ", kBytesPerMaskByte,
                " times the mask's.");
  }
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2"))
    return compare_with_avx2(before.data(), after.data(), mask.data(), size);
#endif
  compare_portably(before.data(), after.data(), mask.data(), size);
}

std::optional<size_t> encode(std::span<const uint8_t> mask, std::span<const Span> spans,
                             std::span<const uint8_t> packed, std::span<uint32_t> entries) {
  check_spans(spans, mask.size() * kBytesPerMaskByte, packed.size());
  if (!may_fit_on_this_cpu(mask, spans, entries.size())) return std::nullopt;

  GapWriter writer(entries);
  size_t position = 0;  // of the run in `packed`
  const bool fits = for_each_run(spans, [&](size_t begin, size_t end) {
    const size_t shift = std::exchange(position, position + end - begin) - begin;
    auto add_group = [&](size_t word, uint64_t bits) {
      for (; bits; bits &= bits - 1) {
        // Where the shift is odd, the two bytes of a changed word lie in two packed words.
        const size_t byte = (word + std::countr_zero(bits)) * kWordBytes;
        if (!writer.add((std::max(byte, begin) + shift) / kWordBytes)) return false;
        if (shift % 2 && byte + 1 < end && !writer.add((byte + 1 + shift) / kWordBytes))
          return false;
      }
      return true;
    };
    return for_each_group(mask, begin / kWordBytes, (end + 1) / kWordBytes, add_group);
  });
  if (!fits) return std::nullopt;
  add_values(entries.first(writer.count()), packed);
  return writer.count();
}

bool apply(std::span<const uint32_t> entries, std::span<uint8_t> chunk) {
  size_t words = entries.size();
  for (uint32_t entry : entries) words += entry & kLongestGap;
  if (words > (chunk.size() + 1) / kWordBytes) return false;

  size_t at = 0;
  for (uint32_t entry : entries) {
    const uint16_t value = entry >> 16;
    at += (entry & kLongestGap) * kWordBytes;
    if (at + 1 < chunk.size()) {
      std::memcpy(&chunk[at], &value, sizeof value);
    } else if (at < chunk.size()) {  // checked again, since another thread may change the entries
      chunk[at] = uint8_t(value);
    }
    at += kWordBytes;
  }
  return true;
}

}  // namespace tx::delta
