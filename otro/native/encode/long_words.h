// Words longer than the usual stripe.
//
// If the budget allows, the whole text is merged with stripes of its longest word's size class.
// Otherwise only a fixed number of such stripes are, picked out obliviously.
#pragma once

#include "encode/merger.h"

namespace otro {

class LongWords {
 public:
  // Declassifies the longest word's size class, and refuses a text that is past the budget.
  LongWords(const Cells& text, size_t budget);

  // The stripe length for the Merger that follows `merge_picked`.
  size_t stripe() const { return slots_ ? Merger::kUsualStripe : class_; }

  // What the long words add to the work, in bytes of ordinary text. Public, like their class.
  size_t extra_cost() const { return extra_cost_; }

  void merge_picked(const MergeTables& tables, Cells& text, Reader& oram) const;

 private:
  size_t class_, extra_cost_, slots_ = 0;
  // The stripes that hold part of a long word are numbered from 1, and the others have 0.
  Secret<std::vector<u32>> numbers_;
};

}  // namespace otro
