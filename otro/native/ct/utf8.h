// Classifies bytes as UTF-8, the way that lossy decoders do.
#pragma once

#include "ct/cells.h"

namespace otro {

// Eight positions. A byte that starts a sequence has exactly one of the first three.
struct Utf8 {
  Masks whole;       // starts a complete character
  Masks unfinished;  // starts one that runs into a hole
  Masks broken;      // starts anything else, and stands for one U+FFFD
  Words length;      // how many bytes that sequence has here
};

// Reads each of cells i to i + 7 as if a sequence began there. Cells that are not holes hold a byte
// in their low bits.
inline Utf8 read_utf8(const Cells& cells, ptrdiff_t i) {
  const Words present = ~equal(cells.at(i), 0), first = cells.at(i) & 0xFF;
  const Words possible = less(first, 0x80) | between(first, 0xC2, 0xF4);
  const Words needed = 1 - ~less(first, 0xC2) - ~less(first, 0xE0) - ~less(first, 0xF0);

  // The second byte's range rules out overlong forms, surrogates and what lies past U+10FFFF.
  Words low = 0x80 + (equal(first, 0xE0) & 0x20) + (equal(first, 0xF0) & 0x10);
  Words high = 0xBF - (equal(first, 0xED) & 0x20) - (equal(first, 0xF4) & 0x30);
  Words going = present & possible, length = present & 1, unfinished = {};
  for (u32 ahead = 1; ahead < 4; ++ahead) {
    const Words cell = cells.at(i + ahead), byte = cell & 0xFF;
    going &= less(splat(ahead), needed);
    unfinished |= going & equal(cell, 0);
    going &= ~less(byte, low) & ~less(high, byte);
    length -= going;
    low = splat(0x80);
    high = splat(0xBF);
  }
  const Words whole = possible & equal(length, needed);
  return {whole, unfinished, present & ~whole & ~unfinished, length};
}

}  // namespace otro
