#include "ct/cells.h"

#include <algorithm>

namespace otro {

void Cells::resize(size_t size) {
  words_.resize(std::min(size, this->size()) + kMargin);
  words_.resize(round_up(size, 8) + 2 * kMargin);
}

// Each cell moves left by the number of holes before it, one bit of that distance a pass, lowest
// bit first. In that order two cells never meet.
Secret<u32> Cells::compact() {
  const size_t count = size();
  Cells distances(count);
  u32 holes = 0;
  for (size_t i = 0; i < count; ++i) {
    const u32 hole = equal((*this)[i], 0);
    distances[i] = holes & ~hole;
    holes -= hole;
  }
  u32* const cell = data();
  u32* const distance = distances.data();
  for (u32 step = 1; step < count; step *= 2) {
    for (size_t i = 0; i < count; i += 8) {
      const size_t from = std::min(i + step, count);
      const Words own = load(distance + i), other = load(distance + from);
      const Words stays = ~has(own, step), arrives = has(other, step);
      store(cell + i, (load(cell + i) & stays) | (load(cell + from) & arrives));
      store(distance + i, (own & stays) | (other & arrives));
    }
  }
  return u32(count) - holes;
}

void Cells::shift_left(Secret<u32> distance, size_t limit) {
  const size_t count = size();
  for (u32 step = 1; step < limit; step *= 2) {
    const Words moves = splat(has(distance, step));
    for (size_t i = 0; i < count; i += 8) {
      set(i, select(moves, at(std::min(i + step, count)), at(i)));
    }
  }
}

void Cells::shift_right(Secret<u32> distance, size_t limit) {
  for (u32 step = 1; step < limit; step *= 2) {
    const Words moves = splat(has(distance, step));
    for (ptrdiff_t i = ptrdiff_t(size()) - 8; i >= 0; i -= 8) {
      set(i, select(moves, at(std::max<ptrdiff_t>(i - step, -8)), at(i)));
    }
  }
}

}  // namespace otro
