#include "decode/stops.h"

#include <algorithm>

#include "ct/declassify.h"
#include "decode/lossy.h"
#include "errors.h"

namespace otro {

Stops::Stops(std::span<const Secret<std::span<const u8>>> padded) {
  if (padded.size() > kMost) throw Refused("there are more than 16 stop strings");
  for (const std::span<const u8> stop : padded) {
    if (stop.size() > kLongest) throw Refused("a stop string is longer than 256 bytes");
    if (!stop.empty()) stops_.emplace_back(stop.begin(), stop.end());
    held_.resize(std::max(held_.size(), stop.size()));
  }
}

// Unless an answer's length is hidden, it and its finish reason are public.
bool Stops::stopped() const { return declassify(Public::kStopped, met_); }

void Stops::filter(Cells& text, Mask last) {
  if (stops_.empty()) return;

  Cells all = held_;
  all.resize(round_up(held_.size() + text.size(), 32));
  std::copy_n(text.data(), text.size(), all.data() + held_.size());
  const u32 length = all.compact();
  std::vector<u8> bytes(all.size() + held_.size(), 0xFF);
  for (size_t i = 0; i < all.size(); ++i) bytes[i] = u8(all[i] | equal(all[i], 0));

  // The first place where a stop string stands whole, and the first where one might yet.
  u32 whole_at = ~0u, begun_at = ~0u;
  for (size_t start = all.size(); start > 0;) {
    start -= 32;
    Bytes whole = {}, begun = {};
    for (const std::vector<u8>& stop : stops_) {
      Bytes equal_so_far = Bytes(splat_byte(stop[0]) != 0xFF), possible = equal_so_far;
      for (size_t i = 0; i < stop.size(); ++i) {
        const Bytes wanted = splat_byte(stop[i]), found = load<Bytes>(&bytes[start + i]);
        const Bytes agrees = Bytes(wanted == found) | Bytes(wanted == 0xFF);
        equal_so_far &= agrees;
        possible &= agrees | Bytes(found == 0xFF);
      }
      whole |= equal_so_far;
      begun |= possible;
    }
    const u32 whole_bits = _mm256_movemask_epi8(__m256i(whole));
    const u32 begun_bits = _mm256_movemask_epi8(__m256i(begun));
    for (u32 i = 32; i-- > 0;) {
      // A mark stays with its name.
      const u32 at = u32(start) + i - (equal(all[ptrdiff_t(start + i) - 1], kByte | kMark) & 1);
      whole_at = select(has(whole_bits, 1u << i), at, whole_at);
      begun_at = select(has(begun_bits, 1u << i), at, begun_at);
    }
  }

  const Mask meets = ~equal(whole_at, ~0u);
  const u32 certain = select(~last & less(begun_at, length), begun_at, length);
  const u32 shown = ~met_ & select(meets, whole_at, certain);
  met_ = opaque(met_ | meets);
  text = all;
  for (size_t i = 0; i < text.size(); i += 8)
    text.set(i, text.at(i) & less(kLanes + u32(i), shown));
  all.shift_left(shown, all.size() + 1);
  all.resize(held_.size());
  held_ = std::move(all);
}

}  // namespace otro
