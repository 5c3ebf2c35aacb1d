#include "encode/window.h"

#include <algorithm>

#include "encode/text.h"

namespace otro {
namespace {

constexpr u32 kNowhere = 1 << 30;

// The eight places from `first` on, each in the lane where a scan meets it.
Words places_from(u32 first) { return ((kLanes - first) & 7) + first; }

}  // namespace

Window::Window(Cells cells, Cells ranks)
    : cells_(std::move(cells)), ranks_(std::move(ranks)), place_(kNowhere) {
  commit(kNoSymbol, kNoSymbol, cells_.size());  // changes nothing, and finds the best pair
}

Window::Lookup Window::propose(Mask active, size_t width) {
  const Mask merging = active & has(best_rank_, ~0u);
  place_ = select(merging, best_place_, kNowhere);
  const Words wanted = places_from(place_ - 1);
  const u32* const cell = cells_.data();
  Words found = {}, place = kLanes;
#pragma GCC unroll 2
  for (size_t i = 0; i < width; i += 8, place += 8) found |= load(cell + i) & equal(place, wanted);
  nearby_ = permute(found, kLanes + (place_ - 1));
  return {nearby_[0] & kValue & has(nearby_[1], kJoins), (kNoSymbol - best_rank_) & merging,
          nearby_[3] & kValue & has(nearby_[3], kJoins)};
}

void Window::commit(Secret<u32> with_left, Secret<u32> with_right, size_t width) {
  // The patch covers the merged cell and the one before it, and the cells after it move up.
  const Words joins = has(permute(nearby_, Words{1, 3}), kJoins);
  const u32 made = (nearby_[1] & kJoins) | kText | (kNoSymbol - best_rank_);
  const Words order = kLanes - (place_ - 1);
  const Words new_cells = permute(Words{nearby_[0], made}, order);
  const Words new_ranks = permute(joins & stored_rank(Words{with_left, with_right}), order);
  const Words patched = places_from(place_ - 1) | ~less(order & 7, 2) << 1 >> 1;
  const Words merged = splat(place_);

  u32 *const cell = cells_.data(), *const rank = ranks_.data();
  best_rank_ = best_place_ = 0;
  for (size_t start = 0; start < width; start += kPlaces) {
    const Words patch_here = patched - u32(start), merged_here = merged - u32(start);
    Words best = splat(~0u), place = kLanes;
    for (size_t i = start, end = std::min(width, start + kPlaces); i < end; i += 8, place += 8) {
      const Words moves = less(merged_here, place), changes = equal(place, patch_here);
      const Words old_cell = select(moves, load(cell + i + 1), load(cell + i));
      const Words old_rank = select(moves, load(rank + i + 1), load(rank + i));
      const Words new_rank = select(changes, new_ranks, old_rank);
      store(cell + i, select(changes, new_cells, old_cell));
      store(rank + i, new_rank);
      best = smaller(best, new_rank ^ place ^ ~(kPlaces - 1));
    }
    const u32 found = smallest(best), found_rank = ~found >> kPlaceBits;
    const Mask better = less(best_rank_, found_rank);
    best_rank_ = select(better, found_rank, best_rank_);
    best_place_ = select(better, u32(start) + (found & (kPlaces - 1)), best_place_);
  }
}

}  // namespace otro
