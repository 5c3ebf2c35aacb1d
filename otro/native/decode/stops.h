// Ends a stream at the first of some secret strings, holding back what might begin one.
#pragma once

#include <span>
#include <vector>

#include "ct/cells.h"

namespace otro {

class Stops {
 public:
  static constexpr size_t kMost = 16, kLongest = 256;

  // Each is UTF-8 and then 0xFF bytes. One that is all padding never matches. Refuses more than
  // kMost of them, or one of more than kLongest bytes.
  explicit Stops(std::span<const Secret<std::span<const u8>>> padded);

  size_t most_held() const { return held_.size(); }
  bool stopped() const { return stopped_; }  // declassified

  // Replaces `text`, whose holes come last, with what may be shown now. With `last`, that is
  // everything before a stop string.
  void filter(Cells& text, bool last);

 private:
  std::vector<Secret<std::vector<u8>>> stops_;
  Cells held_;
  bool stopped_ = false;
};

}  // namespace otro
