#include "model/spec.h"

#include <algorithm>
#include <string>

#include "errors.h"

namespace otro {
namespace {

constexpr u32 kMostMachines = 32;

void require(bool condition, const char* otherwise) {
  if (!condition) throw Unsupported(otherwise);
}

// The message is a row of fields, each a 32-bit length and that many bytes.
class Fields {
 public:
  explicit Fields(std::string_view message) : rest_(message) {}

  std::string_view bytes() { return take(load<u32>(take(4).data())); }

  std::vector<u32> words(size_t group, u32 limit, const char* past_limit = kMalformed) {
    const std::string_view field = bytes();
    require(field.size() % (4 * group) == 0, kMalformed);
    std::vector<u32> words(field.size() / 4);
    for (size_t i = 0; i < words.size(); ++i) {
      words[i] = load<u32>(field.data() + 4 * i);
      require(words[i] < limit, past_limit);
    }
    return words;
  }

  std::vector<u32> ids() { return words(1, kNoSymbol, "a token id is above 1,048,574"); }

  u32 choice(u32 options) {
    const std::vector<u32> field = words(1, options);
    require(field.size() == 1, kMalformed);
    return field[0];
  }

  // Each string ends in 0xFF, which UTF-8 never holds.
  std::vector<std::string_view> strings() {
    std::vector<std::string_view> strings;
    for (std::string_view field = bytes(); !field.empty();) {
      const size_t end = field.find('\xFF');
      require(end != field.npos, kMalformed);
      strings.push_back(field.substr(0, end));
      field.remove_prefix(end + 1);
    }
    return strings;
  }

  std::vector<Token> tokens() {
    const std::vector<std::string_view> texts = strings();
    const std::vector<u32> numbers = ids();
    require(texts.size() == numbers.size(), kMalformed);
    std::vector<Token> tokens(texts.size());
    for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = {texts[i], numbers[i]};
    return tokens;
  }

  MachineTables machine() {
    const MachineTables tables = {choice(2) != 0, choice(kMostStates + 1), bytes(), bytes()};
    const size_t size = tables.next.size();
    require(size > 0 && size <= kMostStates * tables.symbols && size % tables.symbols == 0 &&
                size == tables.outputs.size(),
            kMalformed);
    return tables;
  }

  static constexpr const char* kMalformed = "the tokenizer's description is malformed";

 private:
  std::string_view take(size_t count) {
    require(count <= rest_.size(), kMalformed);
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace

Spec Spec::parse(std::string_view message) {
  Fields fields(message);
  Spec spec;
  spec.tokens = fields.tokens();
  spec.merges = fields.strings();
  require(spec.merges.size() % 2 == 0, Fields::kMalformed);

  const std::vector<Token> added = fields.tokens();
  const std::vector<u32> flags = fields.words(5, 2);
  require(flags.size() == 5 * added.size(), Fields::kMalformed);
  for (size_t i = 0; i < added.size(); ++i) {
    const u32* const flag = &flags[5 * i];
    require(!added[i].text.empty(), Fields::kMalformed);
    spec.added.push_back(
        {added[i], flag[0] != 0, flag[1] != 0, flag[2] != 0, flag[3] != 0, flag[4] != 0});
  }

  spec.ids_before = fields.ids();
  spec.ids_after = fields.ids();
  spec.symbols = fields.words(2, kCodePoints);
  for (u32 left = fields.choice(kMostMachines + 1); left > 0; --left) {
    spec.machines.push_back(fields.machine());
  }
  spec.prefix = Prefix(fields.choice(4));
  spec.fold = Fold(fields.choice(3));
  for (bool* flag :
       {&spec.nfc, &spec.split_at_spaces, &spec.ignore_merges, &spec.strip_leading_space}) {
    *flag = fields.choice(2);
  }
  require(spec.byte_level() != spec.symbols.empty(), Fields::kMalformed);
  spec.run_budget = size_t{1} << fields.choice(40);

  UnicodeData& unicode = spec.unicode;
  unicode.combining = fields.words(2, kCodePoints);
  unicode.decompositions = fields.words(5, kCodePoints);
  unicode.compositions = fields.words(3, kCodePoints);
  return spec;
}

}  // namespace otro
