// From padded bytes to ids.
#pragma once

#include <optional>
#include <span>
#include <variant>

#include "encode/added_tokens.h"
#include "encode/long_words.h"
#include "encode/merger.h"
#include "encode/nfc.h"
#include "encode/padding.h"
#include "encode/words.h"

namespace otro {

constexpr size_t kLongestText = 8 << 20;  // bytes, padding included
constexpr size_t kLargestChunk = 65536;   // ids

// UTF-8 and then 0xFF bytes. Where there is a control bitmap, special tokens match only on its
// bits.
struct PaddedText {
  Secret<std::span<const u8>> bytes;                   // at most kLongestText
  std::optional<Secret<std::span<const u8>>> control;  // a bit for each of them
};

class Encoder {
 public:
  Encoder(const Spec& spec, const Vocabulary& vocabulary);

  // The table that an encoding's `oram` must read.
  const Table& oram_table() const { return merges_.of_symbols.entries(); }
  size_t bytes() const { return merges_.of_symbols.bytes() + merges_.of_bytes.bytes(); }

  // All stages before merging. Returns a public bound on how many cells are in use.
  size_t find_words(const PaddedText& input, Cells& text) const;

 private:
  friend class Encoding;

  Secret<std::vector<u32>> to_ids(const Cells& tokens, size_t count) const;

  Prefix prefix_;
  Fold fold_;
  size_t run_budget_;
  std::vector<u32> ids_before_, ids_after_;
  AddedTokens raw_tokens_, normalized_tokens_;
  std::optional<Nfc> nfc_;
  std::variant<PatternWords, UnjoinableWords> words_;
  MergeTables merges_;
  SparseMap id_offsets_;  // from a symbol to its id
};

// One request. Everything that can refuse it happens in the constructor, which needs no ORAM.
class Encoding {
 public:
  Encoding(const Encoder& encoder, const PaddedText& input, bool add_special_tokens);

  // The work ahead, in bytes of ordinary text. It follows from public values.
  size_t cost() const { return used_ + long_words_.extra_cost(); }
  bool done() const { return merger_ && merger_->done(); }

  // Works on, and returns the next ids: some multiple of `every`, possibly none, or at the end all
  // that are left. With `every` zero it goes to the end at once. `every` is at most
  // kLargestChunk. How many ids there are is declassified.
  Secret<std::vector<u32>> advance(size_t every, Reader& oram);

  // In place of `advance`: goes to the end, and declassifies only the count's edge. Gives nothing
  // if the count is past the last one.
  std::optional<PaddedIds> finish_padded(std::span<const u32> edges, Reader& oram);

 private:
  // Merges on, and returns how many tokens are pending.
  Secret<u32> collect(size_t every, Reader& oram);
  void append(Secret<std::span<const u32>> cells, u32 flags);

  const Encoder& encoder_;
  const bool add_special_tokens_;
  Cells text_;  // until the merger takes it
  const size_t used_;
  const LongWords long_words_;
  std::optional<Merger> merger_;
  size_t collected_ = 0;  // cells of the merger's text
  Cells pending_;         // tokens not handed out yet, whose number is secret
};

}  // namespace otro
