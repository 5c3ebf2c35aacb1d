// A libFuzzer target for what the core parses: a tokenizer's description, padded text, ids and stop
// strings. An input that starts with 'S' is a description; any other is a request to the tokenizer
// whose description is in the file $OTRO_FUZZ_SPEC.
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "errors.h"
#include "tokenizer.h"

using namespace otro;

namespace {

constexpr PoolSettings kPools = {.workers = 0, .encode_copies = 1, .decode_copies = 1};

void exercise(Tokenizer& tokenizer, std::span<const u8> input) {
  const std::span<const u8> control = input.first((input.size() + 7) / 8);
  try {
    Encoding whole(tokenizer.encoder(), {input, control}, true), chunks = whole;
    std::vector<u32> joined;
    while (!chunks.done()) {
      for (u32 id : tokenizer.advance(chunks, 3)) joined.push_back(id);
    }
    if (joined != tokenizer.advance(whole, 0)) std::abort();
  } catch (const Refused&) {
  }

  std::vector<u32> ids;
  for (size_t i = 0; i + 1 < std::min<size_t>(input.size(), 64); i += 2) {
    ids.push_back(u32(input[i]) << input[i + 1] % 25);
  }
  tokenizer.decode(ids, input.size() % 2);
  const std::span<const u8> stops[] = {input.last(input.size() % 7),
                                       input.first(input.size() % 200)};
  Stream stream = tokenizer.stream(Specials::kMarked, Stops(stops));
  std::vector<u8> frames((ids.size() + 1) * stream.frame_size());
  stream.step(tokenizer.spell(ids), frames.data());
  stream.finish(&frames[ids.size() * stream.frame_size()]);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const u8* data, size_t size) {
  static Tokenizer* const fixed = [] {
    std::ostringstream spec;
    spec << std::ifstream(std::getenv("OTRO_FUZZ_SPEC")).rdbuf();
    return new Tokenizer(spec.str(), kPools);
  }();
  if (size == 0 || data[0] != 'S') {
    exercise(*fixed, {data, size});
    return 0;
  }
  try {
    Tokenizer described({reinterpret_cast<const char*>(data + 1), size - 1}, kPools);
    const u8 text[] = "ae le\n<s> 12 e\xCC\x81\xE2\x96\x81";
    exercise(described, text);
  } catch (const Unsupported&) {
  } catch (const std::invalid_argument&) {  // so many ids that the default epoch is too long
  }
  return 0;
}
