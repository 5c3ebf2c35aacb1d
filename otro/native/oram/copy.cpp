#include "oram/copy.h"

#include <bit>
#include <stdexcept>
#include <string>

#include "ct/declassify.h"

namespace otro {
namespace {

// Subtracting an index from a tag leaves just the position if they agree, and more if they don't.
// So the smallest difference is the first access that asked for the index.
template <int kParts>
Batch smallest_difference(const u32* tags, size_t count, const Batch& wanted) {
  Words index[kParts], best[kParts];
  for (int i = 0; i < kParts; ++i) index[i] = wanted.part[i], best[i] = splat(~0u);
#pragma GCC unroll 4
  for (size_t position = 0; position < count; ++position) {
    const Words tag = splat(tags[position]);
#pragma GCC unroll 4
    for (int i = 0; i < kParts; ++i) best[i] = smaller(best[i], tag - index[i]);
  }
  Batch result;
  for (int i = 0; i < kParts; ++i) result.part[i] = best[i];
  return result;
}

// A block has the first bytes of four entries, then their second bytes, and so on.
void pack(const Table& table, u8* blocks) {
  constexpr size_t kTile = Permutation::kColumns;
  const size_t width = table.width();
  for (size_t start = 0; start < table.size(); start += kTile, blocks += kTile * width) {
    for (size_t byte = 0; byte < width; ++byte) {
      const u8* const plane = table.plane(byte) + start;
#pragma GCC unroll 8
      for (size_t i = 0; i < kTile; i += 4)
        store(blocks + i * width + 4 * byte, load<u32>(plane + i));
    }
  }
}

}  // namespace

// The only code whose addresses differ between two texts. It keeps its name in the shipped binary,
// so that a trace can be held to that.
extern "C" __attribute__((noinline, visibility("default"))) void otro_read_slots(const u8* table,
                                                                                 const Batch& where,
                                                                                 size_t count,
                                                                                 u8* out) {
  for (size_t i = 0; i < count; ++i) out[i] = table[where.get(i)];
}

size_t Copy::longest_epoch(const Table& source) {
  return std::min(size_t{1} << 16, size_t{1} << (32 - std::bit_width(source.size())));
}

Copy::Copy(const Table& source, size_t epoch, Shuffle shuffle)
    : source_(source),
      shuffle_(shuffle),
      epoch_(epoch),
      position_bits_(u32(std::countr_zero(longest_epoch(source)))),
      used_(epoch),
      permutation_(source.size() + epoch) {
  if (epoch < kBatch || epoch > longest_epoch(source)) {
    throw std::invalid_argument("the epoch must be 32 to " + std::to_string(longest_epoch(source)) +
                                " accesses for this vocabulary");
  }
}

size_t Copy::bytes() const {
  return permutation_.bytes() + (permutation_.size() + epoch_) * source_.width() +
         epoch_ * sizeof(u32);
}

void Copy::rebuild() {
  serving_ = false;
  used_ = epoch_;
  if (tags_.empty()) {
    slots_.resize(permutation_.size() * source_.width());
    stash_ = Table(epoch_, source_.width());
    tags_.resize(epoch_ + kBatch);
  }
  permutation_.rekey();
  Table shuffled(permutation_.size(), source_.width());
  shuffle_(permutation_, source_, shuffled);
  pack(shuffled, slots_.data());
  used_ = 0;
  serving_ = true;
}

Batch Copy::positions(size_t count) const {
  if (count > room() || count > kBatch) throw std::logic_error("access past the end of an epoch");
  const Words first = kLanes + u32(used_);
  return {{first, first + 8, first + 16, first + 24}};
}

Batch Copy::earliest(const Batch& tags, size_t count) const {
  const auto scan = count <= 8    ? smallest_difference<1>
                    : count <= 16 ? smallest_difference<2>
                    : count <= 24 ? smallest_difference<3>
                                  : smallest_difference<4>;
  return scan(tags_.data(), used_ + count, tags);
}

Batch Copy::fetch(const Batch& indices, size_t count) {
  Batch secret = permutation_(indices, count);
  for (size_t unused = count; unused < kBatch; ++unused) secret.put(unused, 0);
  // No index is fetched twice under one key, so its slot is a fresh pseudorandom value.
  const Batch slots = declassify(Public::kOramSlot, secret);
  const u32 width = u32(source_.width());
  const Batch offsets = each([&](Words slot) { return (slot & ~3u) * width + (slot & 3); }, slots);
  for (size_t byte = 0; byte < width; ++byte) {
    otro_read_slots(slots_.data() + 4 * byte, offsets, count, stash_.plane(byte) + used_);
  }
  used_ += count;
  return slots;
}

Batch Copy::read(const Batch& indices, size_t count, Batch* words) {
  if (!serving_) throw std::logic_error("read from a spent copy");
  const Batch own = positions(count);

  // The batch joins the stash before the search, so that it finds repeats within itself too.
  const Batch wanted = each([&](Words index) { return index << position_bits_; }, indices);
  store(&tags_[used_], each([](Words tag, Words at) { return tag | at; }, wanted, own));
  const Batch first = earliest(wanted, count);

  // Access number n has dummy number n to itself, and takes it if the stash has the answer.
  auto real_or_dummy = [&](Words index, Words found, Words at) {
    return select(equal(found, at), index, at + u32(source_.size()));
  };
  const Batch slots = fetch(each(real_or_dummy, indices, first, own), count);
  for (size_t word = 0; 4 * word < stash_.width(); ++word) {
    words[word] = stash_.scan(first, count, word, used_);
  }
  return slots;
}

Batch Copy::pad(size_t count) {
  serving_ = false;
  return fetch(each([&](Words at) { return at + u32(source_.size()); }, positions(count)), count);
}

}  // namespace otro
