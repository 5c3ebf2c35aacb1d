// Secret random words: AES-128 in counter mode.
#pragma once

#include "ct/mask.h"

namespace otro {

class Keystream {
 public:
  Keystream();  // under a fresh key from the operating system
  explicit Keystream(const Secret<u8> (&key)[16]) { expand(key); }
  Keystream(const Keystream&) = delete;
  ~Keystream();

  Secret<u64> next();

  // Uniform to within bound / 2^64, with no rejection loop whose length could show.
  Secret<u32> below(u32 bound) { return u32(static_cast<unsigned __int128>(next()) * bound >> 64); }

 private:
  void expand(const Secret<u8> (&key)[16]);

  __m128i round_keys_[11];  // secret; a template argument would lose the type's attributes
  Secret<u64> buffer_[16];
  u64 drawn_ = 0;
};

}  // namespace otro
