// The space rules of SentencePiece-style tokenizers.
#pragma once

#include "ct/cells.h"
#include "model/spec.h"

namespace otro {

// Puts a space before stretches of text, in the hole that precedes each: an added token leaves
// one, and cell 0 is kept free for this. Then writes U+2581 as a space, if `spec` folds them, and
// closes the holes.
void normalize_spaces(Cells& text, Prefix prefix, Fold fold);

}  // namespace otro
