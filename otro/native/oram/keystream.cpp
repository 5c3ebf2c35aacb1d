#include "oram/keystream.h"

#include <string.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "ct/declassify.h"

namespace otro {
namespace {

template <int... kRoundConstants>
void schedule(__m128i* keys) {
  auto step = [&](__m128i assist) {
    __m128i key = *keys;
    key ^= _mm_slli_si128(key, 4);
    key ^= _mm_slli_si128(key, 8);
    *++keys = key ^ _mm_shuffle_epi32(assist, 0xFF);
  };
  (step(_mm_aeskeygenassist_si128(*keys, kRoundConstants)), ...);
}

}  // namespace

Keystream::Keystream() {
  u8 key[16];
  if (getentropy(key, sizeof key) != 0) {
    throw std::system_error(errno, std::generic_category(), "no random key for the ORAM");
  }
  classify(key, sizeof key);
  expand(key);
  explicit_bzero(key, sizeof key);
}

Keystream::~Keystream() {
  explicit_bzero(round_keys_, sizeof round_keys_);
  explicit_bzero(buffer_, sizeof buffer_);
}

void Keystream::expand(const Secret<u8> (&key)[16]) {
  round_keys_[0] = load<__m128i>(key);
  schedule<0x01, 0x02, 0x04, 0x08, 0x10, 0x20, 0x40, 0x80, 0x1B, 0x36>(round_keys_);
}

Secret<u64> Keystream::next() {
  if (drawn_ % 16 == 0) {
    for (u64 i = 0; i < 8; ++i) {
      __m128i block = _mm_set_epi64x(0, int64_t(drawn_ / 2 + i)) ^ round_keys_[0];
      for (int round = 1; round < 10; ++round) block = _mm_aesenc_si128(block, round_keys_[round]);
      store(buffer_ + 2 * i, _mm_aesenclast_si128(block, round_keys_[10]));
    }
  }
  return buffer_[drawn_++ % 16];
}

}  // namespace otro
