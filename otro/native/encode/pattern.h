// Runs a pre-tokenizer that otro/pattern_machines.py has compiled to a row of finite machines.
//
// Every position of the text gets a symbol for its character. Each machine then passes over all of
// them, from one end or the other, and rewrites them. The last leaves the flags below.
#pragma once

#include "ct/scan.h"
#include "model/spec.h"

namespace otro {

// The tables are public and are read whole, 32 positions at a time. Only the state is passed on
// from one position to the next, by a shuffle within a register.
class Machine {
 public:
  explicit Machine(const MachineTables& tables);

  // Their number is a multiple of 32. One that the tables lack gives an unspecified result.
  void run(Secret<std::span<u8>> symbols) const;

 private:
  bool leftwards_;
  size_t states_, groups_;  // a row has `groups_` times 16 symbols
  Aligned<u8> next_, outputs_;
};

class Pattern {
 public:
  static constexpr u32 kStarts = 1;   // begins a word, or is no text
  static constexpr u32 kRemoved = 2;  // the first byte of a character that is left out

  explicit Pattern(const Spec& spec);

  // The flags of each cell. The text's size is a multiple of 32.
  Cells operator()(const Cells& text) const;

 private:
  SparseMap symbols_;
  std::vector<Machine> machines_;
};

}  // namespace otro
