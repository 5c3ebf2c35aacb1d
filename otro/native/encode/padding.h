// Rounds a prompt's token count up to an edge, which is all that the host learns of it.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ct/cells.h"

namespace otro {

struct PaddedIds {
  Secret<std::vector<u32>> ids;  // copies of the first id, and then the ids, up to an edge
  Secret<u32> count;
};

// The first of the rising `edges` that holds `count`, if any does. It is declassified.
std::optional<size_t> edge_for(Secret<u32> count, std::span<const u32> edges);

// The first `count` of `ids` are real, and their size is the edge.
PaddedIds pad_in_front(Secret<std::vector<u32>> ids, Secret<u32> count);

// For ids that are followed by words of 0xFF bytes.
std::optional<PaddedIds> pad_ids(Secret<std::span<const u32>> words, std::span<const u32> edges);

}  // namespace otro
