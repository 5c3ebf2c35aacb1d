#include "ct/bits.h"

namespace otro {

Bits operator&(Bits a, const Bits& b) {
  for (size_t i = 0; i < a.words_.size(); ++i) a.words_[i] &= b.words_[i];
  return a;
}

Bits operator|(Bits a, const Bits& b) {
  for (size_t i = 0; i < a.words_.size(); ++i) a.words_[i] |= b.words_[i];
  return a;
}

Bits operator~(Bits a) {
  for (u64& word : a.words_) word = ~word;
  return a;
}

Bits Bits::later() const {
  Bits result(size());
  for (size_t i = 0; i < words_.size(); ++i) {
    result.words_[i] = words_[i] << 1 | (i ? words_[i - 1] >> 63 : 0);
  }
  return result;
}

Bits Bits::earlier() const {
  Bits result(size());
  for (size_t i = 0; i < words_.size(); ++i) {
    result.words_[i] = words_[i] >> 1 | (i + 1 < words_.size() ? words_[i + 1] << 63 : 0);
  }
  return result;
}

Bits Bits::spread_later(const Bits& through) const {
  Bits result(size());
  u64 reached = 0;
  for (size_t i = 0; i < words_.size(); ++i) {
    u64 open = through.words_[i];
    reached = words_[i] | (reached >> 63 & open);
    for (int step = 1; step < 64; step *= 2) {
      reached |= reached << step & open;
      open &= open << step;
    }
    result.words_[i] = reached;
  }
  return result;
}

Bits Bits::spread_earlier(const Bits& through) const {
  Bits result(size());
  u64 reached = 0;
  for (size_t i = words_.size(); i-- > 0;) {
    u64 open = through.words_[i];
    reached = words_[i] | (reached << 63 & open);
    for (int step = 1; step < 64; step *= 2) {
      reached |= reached >> step & open;
      open &= open >> step;
    }
    result.words_[i] = reached;
  }
  return result;
}

}  // namespace otro
