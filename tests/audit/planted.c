// Leaks for the audit to catch. None has a branch that depends on the text.
#include <stddef.h>
#include <stdint.h>
#include <sys/random.h>

enum { kBatch = 32, kSlots = 1 << 17 };
enum Plant { kNone, kLookup, kMaskedLookup, kShifted, kFlipped, kLowBit, kRepeating, kFew, kTable };

typedef void ReadSlots(const uint8_t* table, const uint32_t* where, size_t count, uint8_t* out);

static uint8_t table[64 * kSlots];

// Stands in for a permutation of 17 bits.
static uint32_t permuted(uint32_t value, const uint32_t* key) {
  for (int round = 0; round < 8; ++round) {
    value = (value * (key[round] | 1) + (key[round] >> 15)) % kSlots;
    value ^= value >> 8;
  }
  return value;
}

// `read_slots` is the shipped otro_read_slots, whose load the audit excuses.
void plant(enum Plant which, const uint8_t* text, size_t size, ReadSlots* read_slots) {
  uint32_t key[8], where[kBatch] = {0};
  uint8_t out[kBatch];
  if (getrandom(key, sizeof key, 0) != sizeof key) __builtin_trap();
  const uint32_t r = key[0] % (kSlots / 2);
  for (uint32_t i = 0; i < (which == kFew ? 1 : size); ++i) {
    const uint32_t byte = text[i], fresh = permuted(i, key), own = i % 256 << 8 | byte;
    if (which == kLookup || which == kMaskedLookup) {
      out[0] = ((volatile uint8_t*)table)[64 * ((which == kMaskedLookup ? r : 0) + byte)];
      continue;
    }
    const uint32_t slots[] = {
        [kNone] = fresh,
        [kShifted] = r + own,
        [kFlipped] = r ^ own,
        [kLowBit] = fresh << 1 | (byte & 1),
        [kRepeating] = permuted(byte, key),
        [kFew] = byte,
        [kTable] = fresh,
    };
    where[0] = slots[which];
    read_slots(table + (which == kTable ? 64 * byte : 0), where, 1, out);
  }
}
