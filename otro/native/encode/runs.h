// Unbreakable runs, whose size class is the one way in which content may raise the cost of merging.
#pragma once

#include "ct/bits.h"
#include "ct/cells.h"

namespace otro {

constexpr size_t kLongestRun = 65536;

// How many cells of its run lie up to and including each position, where a set bit continues the
// run of the cell before.
Cells run_lengths(const Bits& continues);

// The smallest power of two, from the power of two `usual` up, that holds the longest run. It
// becomes public. Refuses a run longer than kLongestRun.
size_t run_class(const Cells& lengths, size_t usual);

// Ends the request if `mask` is set, which makes that one bit public.
void refuse_if(Mask mask, const char* reason);

}  // namespace otro
