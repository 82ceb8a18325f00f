#include "memory/transpose.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include <cstring>

namespace tx {
namespace {

// Interleaving row i with row i + 4, three times over, transposes an 8 x 8 block.
template <class Rows>
[[gnu::target("avx2")]] void transpose(const std::byte* from, int64_t from_pitch, std::byte* to,
                                       int64_t to_pitch, int64_t rows, int64_t columns) {
  constexpr int64_t kItem = sizeof(Rows::first) / kTransposeBlock;
  for (int64_t c = 0; c < columns; c += kTransposeBlock) {
    for (int64_t r = 0; r < rows; r += kTransposeBlock) {
      decltype(Rows::first) block[kTransposeBlock];
      for (int i = 0; i < kTransposeBlock; ++i) {
        std::memcpy(&block[i], from + (r + i) * from_pitch + c * kItem, sizeof block[i]);
      }
      for (int round = 0; round < 3; ++round) {
        Rows mixed[4];
        for (int i = 0; i < 4; ++i) mixed[i] = Rows::interleave(block[i], block[i + 4]);
        for (int i = 0; i < 4; ++i) {
          block[2 * i] = mixed[i].first;
          block[2 * i + 1] = mixed[i].second;
        }
      }
      for (int i = 0; i < kTransposeBlock; ++i) {
        std::memcpy(to + (c + i) * to_pitch + r * kItem, &block[i], sizeof block[i]);
      }
    }
  }
}

struct RowsOf16Bits {
  __m128i first, second;

  [[gnu::target("avx2")]] static RowsOf16Bits interleave(__m128i a, __m128i b) {
    return {_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)};
  }
};

struct RowsOf32Bits {
  __m256i first, second;

  [[gnu::target("avx2")]] static RowsOf32Bits interleave(__m256i a, __m256i b) {
    __m256i low = _mm256_unpacklo_epi32(a, b), high = _mm256_unpackhi_epi32(a, b);
    return {_mm256_permute2x128_si256(low, high, 0x20), _mm256_permute2x128_si256(low, high, 0x31)};
  }
};

}  // namespace

Transposer transposer(size_t itemsize) {
  if (!__builtin_cpu_supports("avx2")) return nullptr;
  if (itemsize == 2) return transpose<RowsOf16Bits>;
  if (itemsize == 4) return transpose<RowsOf32Bits>;
  return nullptr;
}

}  // namespace tx
#else
tx::Transposer tx::transposer(size_t) { return nullptr; }
#endif
