// A secret permutation that is its own oblivious shuffle.
//
// Indices form a matrix of `rows` by 512. Feistel rounds take turns to XOR the column with a random
// function of the row, and to add a random function of the column to the row. Applied to a whole
// table, either is a fixed network of conditional moves.
#pragma once

#include <array>

#include "ct/scan.h"

namespace otro {

class Permutation {
 public:
  // Security parameters, not tuning knobs: docs/tokenizer-security.md has the argument.
  static constexpr size_t kRounds = 20;
  static constexpr u32 kMinRows = 129;
  static constexpr u32 kColumns = 512;

  static size_t size_for(size_t at_least);

  explicit Permutation(size_t at_least);

  size_t size() const { return size_t{rows_} * kColumns; }
  size_t bytes() const { return kRounds / 2 * (functions_[0].bytes() + functions_[1].bytes()); }
  void rekey();

  // Where the first `lanes` indices go. They are below size(), and `lanes` is at most kBatch.
  Batch operator()(const Batch& indices, size_t lanes = kBatch) const;

  // Moves entry i of `source` to entry (*this)(i) of `target`, whose size is size().
  void shuffle(const Table& source, Secret<Table>& target) const;

 private:
  void flip_columns(const Secret<Table>& function, Secret<u8*> plane) const;
  void turn_rows(const Secret<Table>& function, Secret<u8*> plane) const;

  u32 rows_;
  std::vector<std::vector<u32>> walks_;           // for turn_rows: public offsets into a strip
  std::array<Secret<Table>, kRounds> functions_;  // even rounds by row, odd rounds by column
};

}  // namespace otro
