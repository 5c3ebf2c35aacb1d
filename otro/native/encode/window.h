// A fixed number of cells that hold whole words, merged one pair a step.
//
// Merging the window's lowest-ranked pair, leftmost first, is the same as BPE on each of its words.
// A merge closes its gap, so the live cells shrink from the right and each step can scan fewer.
#pragma once

#include "ct/cells.h"
#include "model/spec.h"

namespace otro {

class Window {
 public:
  // The two pairs that a merge creates: (left, made) and (made, right). All zero without a merge.
  struct Lookup {
    Secret<u32> left, made, right;
  };

  // The rank of the pair that starts at a cell is the symbol that it would become. Ranks are
  // stored inverted, so that a hole's zero is the worst.
  static Words stored_rank(Words symbol) { return (kNoSymbol - symbol) << kPlaceBits; }

  Window() = default;
  Window(Cells cells, Cells ranks);  // of one size, with a stored_rank for each cell

  Cells& cells() { return cells_; }

  // Picks the best pair of the first `width` cells, if `active` is set and there is one. `width`
  // is at most the window's size, and covers every pair that can still merge.
  Lookup propose(Mask active, size_t width);

  // Makes that merge, given what the two new pairs would become: a symbol, or kNoSymbol. After a
  // proposal of nothing, it does the same work and changes nothing.
  void commit(Secret<u32> with_left, Secret<u32> with_right, size_t width);

 private:
  static constexpr u32 kPlaceBits = 12, kPlaces = 1 << kPlaceBits;

  Cells cells_, ranks_;
  Secret<u32> best_rank_ = 0, best_place_ = 0;
  Secret<u32> place_ = 0;  // of the proposed merge
  Words nearby_ = {};      // the cells from place_ - 1 on
};

}  // namespace otro
