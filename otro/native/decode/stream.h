// From spelled tokens to frames of text, one a token and all of one size.
#pragma once

#include "decode/lossy.h"
#include "decode/spelling.h"
#include "decode/stops.h"

namespace otro {

class Stream {
 public:
  Stream(const Spelling& spelling, bool strip_leading_space, bool skip_special, Stops stops);

  // A frame is whole UTF-8 characters and then 0xFF bytes.
  size_t frame_size() const { return longest_piece_ + stops_.most_held(); }
  bool stopped() const { return stops_.stopped(); }

  // Takes in tokens that the stream continues, and shows nothing of them.
  void prime(const Spelled& tokens);

  // Writes a frame for each token. `frames` has room for frame_size() bytes a token.
  void step(const Spelled& tokens, Secret<u8*> frames);

  // Writes the frame of whatever was waiting.
  void finish(Secret<u8*> frame);

  // The reference's rule for a finished text, which no stream can follow: if a run of byte_fallback
  // tokens is not valid UTF-8 as a whole, each of them becomes U+FFFD.
  void replace_broken_runs(Spelled& tokens) const;

 private:
  Mask counts(Secret<u32> kind) const;
  Cells piece(const Spelled& tokens, size_t i);
  void write(Cells text, bool last, Secret<u8*> frame);

  const size_t longest_piece_;
  const u32 skipped_kinds_;
  const bool strip_leading_space_;
  Mask at_start_ = ~0u;
  Lossy lossy_;
  Stops stops_;
};

}  // namespace otro
