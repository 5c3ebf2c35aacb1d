// Ends a stream at the first of some secret strings, holding back what might begin one.
#pragma once

#include <span>
#include <vector>

#include "ct/cells.h"

namespace otro {

class Stops {
 public:
  static constexpr size_t kMost = 16, kLongest = 256;

  // Each is text and then 0xFF bytes. One that is all padding never matches. Refuses more than
  // kMost of them, or one of more than kLongest bytes.
  explicit Stops(std::span<const Secret<std::span<const u8>>> padded);

  size_t most_held() const { return held_.size(); }
  Mask met() const { return met_; }
  bool stopped() const;  // declassified

  // Replaces `text`, whose holes come last, with what may be shown now. With `last`, that is
  // everything before a stop string. Once one has been met, nothing is.
  void filter(Cells& text, Mask last);

 private:
  std::vector<Secret<std::vector<u8>>> stops_;
  Cells held_;
  Mask met_ = 0;
};

}  // namespace otro
