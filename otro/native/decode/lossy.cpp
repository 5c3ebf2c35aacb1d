#include "decode/lossy.h"

#include <algorithm>
#include <string>

#include "ct/utf8.h"

namespace otro {

size_t Lossy::public_length(std::string_view bytes) {
  if (std::ranges::all_of(bytes, [](u8 byte) { return byte < 0x80; })) return bytes.size();
  std::string padded(bytes);
  padded.resize(round_up(bytes.size(), 8));
  const u8* const data = reinterpret_cast<const u8*>(padded.data());
  return Lossy().feed(data, padded.size(), u32(bytes.size()), ~0u).compact();
}

Cells Lossy::feed(Secret<const u8*> bytes, size_t size, Secret<u32> length, Mask last,
                  Mask marked) {
  Cells input(8 + size);
  input.set(0, waiting_);
  for (size_t i = 0; i < size; i += 8) {
    const Words widened = Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes + i))));
    input.set(8 + i, less(kLanes + u32(i), length) & (widened | kByte));
  }

  // Each sequence's length and fate, at its first byte.
  constexpr u32 kWhole = 8, kWaits = 16;
  Cells sequences(input.size());
  for (size_t i = 0; i < input.size(); i += 8) {
    const Utf8 utf8 = read_utf8(input, i);
    sequences.set(i, utf8.length | (utf8.whole & kWhole) | (utf8.unfinished & (~last & kWaits)));
  }

  Cells output(3 * input.size());
  Words waits[3] = {};
  for (ptrdiff_t i = 0; i < ptrdiff_t(input.size()); i += 8) {
    Words sequence = sequences.at(i), starts = ~equal(sequence, 0);
    for (u32 back = 1; back < 4; ++back) {
      const Words earlier = sequences.at(i - back), covers = less(splat(back), earlier & 7);
      sequence = select(covers, earlier, sequence);
      starts &= ~covers;
    }
    const Words cell = input.at(i), replaced = starts & equal(sequence & (kWhole | kWaits), 0);
    const Words first = (has(sequence, kWhole) & cell) | (replaced & (kByte | 0xEF));
    for (size_t lane = 0; lane < 8; ++lane) {
      output[3 * (i + lane)] = first[lane];
      output[3 * (i + lane) + 1] = replaced[lane] & (kByte | 0xBF);
      output[3 * (i + lane) + 2] = replaced[lane] & (kByte | 0xBD);
    }
    const Words from_end = length + 7 - (kLanes + u32(i));
    for (u32 k = 0; k < 3; ++k) waits[k] |= cell & has(sequence, kWaits) & equal(from_end, k);
  }
  waiting_ = Words{0, 0, 0, 0, 0, either(waits[2]), either(waits[1]), either(waits[0])};
  // What was waiting has the first 24 cells, and begins with holes. It moves up to make room.
  for (size_t i = 0; i < 23; ++i) output[i] = output[i + 1];
  output[23] = marked & (kByte | kMark);
  output.compact();
  return output;
}

}  // namespace otro
