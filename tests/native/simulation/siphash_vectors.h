// Known answers for derive(), which is SipHash-2-4 with 128 bits of output. Both sides of a
// handshake would agree on a wrong function, so only an outside value can show that it is right.
#pragma once

#include <bit>
#include <numeric>
#include <string>

#include "base/secret.h"
#include "check.h"

namespace tx::test {

// The inputs are those of the reference implementation's test vectors: the key is the bytes 0 to
// 15, and a message of length n is the bytes 0 to n - 1. Each digest is the output of this command
// for its message:
//     openssl mac -macopt hexkey:000102030405060708090a0b0c0d0e0f -macopt size:16 SIPHASH
inline void check_siphash() {
  constexpr Secret kKey = {0x0706050403020100, 0x0f0e0d0c0b0a0908};
  constexpr std::pair<size_t, std::string_view> kDigests[] = {
      {0, "A3817F04BA25A8E66DF67214C7550293"},   {1, "DA87C1D86B99AF44347659119B22FC45"},
      {7, "A1F1EBBED8DBC153C0B84AA61FF08239"},   {8, "3B62A9BA6258F5610F83E264F31497B4"},
      {9, "264499060AD9BAABC47F8B02BB6D71ED"},   {15, "5493E99933B0A8117E08EC0F97CFC3D9"},
      {16, "6EE2A4CA67B054BBFD3315BF85230577"},  {17, "473D06E8738DB89854C066C47AE47740"},
      {31, "2939B0183223FAFC1723DE4F52C43D35"},  {32, "7C3956CA5EEAFC3E363E9D556546EB68"},
      {33, "77C6077146F01C32B6B69D5F4EA9FFCF"},  {63, "5150D1772F50834A503E069A973FBD7C"},
      {255, "1C9BB67528165F8E468248E3799B0EAB"}, {256, "67A00304D3834C4612EAEE7B5F579ACB"},
  };
  for (const auto& [length, expected] : kDigests) {
    std::string message(length, '\0'), digest;
    std::iota(message.begin(), message.end(), 0);
    for (uint8_t byte : std::bit_cast<std::array<uint8_t, 16>>(derive(kKey, message))) {
      digest += {"0123456789ABCDEF"[byte / 16], "0123456789ABCDEF"[byte % 16]};
    }
    check(digest == expected, "SipHash of ", length, " bytes is ", digest, ", not ", expected);
  }
}

}  // namespace tx::test
