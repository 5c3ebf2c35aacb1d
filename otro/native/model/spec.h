// A tokenizer as otro/spec.py describes it to the core. Everything here is public.
#pragma once

#include <string_view>
#include <vector>

#include "ct/mask.h"

namespace otro {

// Token ids and merge symbols have 20 bits, and the last value means "none".
constexpr u32 kNoSymbol = (1 << 20) - 1;
constexpr size_t kLongestToken = 255;  // bytes
constexpr u32 kCodePoints = 0x110000;

struct Token {
  std::string_view text;
  u32 id;
};

struct AddedToken : Token {
  bool special, skipped, normalized, lstrip, rstrip;
};

// Where a space is put before the text between added tokens.
enum class Prefix : u32 { kNone, kByNormalizer, kIfMissing, kFirstIfMissing };

// Which stage makes a space and U+2581 the same character. With none, the model is byte-level.
enum class Fold : u32 { kNone, kByNormalizer, kByPreTokenizer };

struct UnicodeData {
  std::vector<u32> combining;       // code point, class
  std::vector<u32> decompositions;  // code point, four parts padded with zeros
  std::vector<u32> compositions;    // first, second, composite
};

constexpr u32 kMostStates = 256;  // of a machine, and as many symbols

// Both tables have a row of `symbols` bytes for each state. The first state is the initial one.
struct MachineTables {
  bool leftwards;
  size_t symbols;
  std::string_view next, outputs;
};

struct Spec {
  // The views point into `message`.
  static Spec parse(std::string_view message);

  bool byte_level() const { return fold == Fold::kNone; }

  std::vector<Token> tokens;
  std::vector<std::string_view> merges;  // left, right, in order of rank
  std::vector<AddedToken> added;
  std::vector<u32> ids_before, ids_after;
  // The pre-tokenizer of a byte-level model: see encode/pattern.h.
  std::vector<u32> symbols;  // a code point, and the symbol from there on
  std::vector<MachineTables> machines;
  Prefix prefix;
  Fold fold;
  bool nfc, split_at_spaces, ignore_merges, strip_leading_space;
  // Work on long runs grows with (cells handled) x (size class). A request may take this much.
  size_t run_budget;
  UnicodeData unicode;
};

}  // namespace otro
