#include "base/secret.h"

#include <sys/random.h>

#include <bit>
#include <cstring>

#include "base/fd.h"

namespace tx {

Secret random_secret() {
  Secret secret;
  if (getrandom(&secret, sizeof secret, 0) != sizeof secret) throw os_error("get random bytes");
  return secret;
}

Secret derive(const Secret& key, std::string_view message) {
  uint64_t a = key[0] ^ 0x736f6d6570736575, b = key[1] ^ 0x646f72616e646f6d ^ 0xee;
  uint64_t c = key[0] ^ 0x6c7967656e657261, d = key[1] ^ 0x7465646279746573;
  auto mix = [&](int rounds) {
    while (rounds-- > 0) {
      a += b, b = std::rotl(b, 13) ^ a, a = std::rotl(a, 32);
      c += d, d = std::rotl(d, 16) ^ c;
      a += d, d = std::rotl(d, 21) ^ a;
      c += b, b = std::rotl(b, 17) ^ c, c = std::rotl(c, 32);
    }
    return a ^ b ^ c ^ d;
  };
  for (size_t at = 0; at <= message.size(); at += 8) {
    uint64_t word = 0;
    if (message.copy(reinterpret_cast<char*>(&word), 8, at) < 8) word |= message.size() << 56;
    d ^= word;
    mix(2);
    a ^= word;
  }
  c ^= 0xee;
  uint64_t first = mix(4);
  b ^= 0xdd;
  return {first, mix(4)};
}

}  // namespace tx
