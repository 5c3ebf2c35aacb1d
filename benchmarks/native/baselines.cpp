// Times one way of protecting the merge table. All but `unprotected` run the same constant-trace
// stages, and differ only in where the lookups go.
//
//   baselines SCHEME SPEC CHUNK TEXT...
//
// Prints the scheme's memory, and for each text a JSON object: the ids, when each chunk of them was
// ready, and the CPU time with all rebuilds. Every text starts on a warm pool.
#include <chrono>
#include <cmath>
#include <ctime>
#include <fstream>
#include <iostream>
#include <optional>
#include <sstream>

#include "oram/pool.h"
#include "path_oram.h"
#include "plain_bpe.h"
#include "sorting_shuffle.h"
#include "tokenizer.h"

using namespace otro;

namespace {

std::string read_file(const char* path) {
  std::ostringstream content;
  content << std::ifstream(path).rdbuf();
  return content.str();
}

template <class T>
void print_list(const std::vector<T>& values) {
  std::cout << '[';
  for (size_t i = 0; i < values.size(); ++i) std::cout << (i ? "," : "") << values[i];
  std::cout << ']';
}

}  // namespace

int main(int count, char** arguments) {
  const std::string scheme = arguments[1], description = read_file(arguments[2]);
  const size_t chunk = std::stoul(arguments[3]);
  const Spec spec = Spec::parse(description);
  const Vocabulary vocabulary(spec);
  const Encoder encoder(spec, vocabulary);
  const Table& table = encoder.oram_table();

  // The square root, rounded to whole batches so that none of an epoch is wasted.
  const size_t root = round_up(size_t(std::sqrt(table.size())), kBatch);
  const PoolSettings ours;
  std::optional<Pools> pools;
  auto start_pool = [&](size_t copies, size_t epoch, Copy::Shuffle shuffle, size_t workers) {
    pools.emplace(std::vector{PoolShape{&table, copies, epoch, shuffle}}, workers, false);
  };
  if (scheme == "one-sqrt-oram") start_pool(1, root, by_sorting, 0);
  if (scheme == "published") start_pool(48, root, by_sorting, 1);
  if (scheme == "ours") start_pool(ours.encode_copies, ours.encode_epoch, Copy::by_network, 1);
  std::optional<PathOram> path_oram;
  if (scheme == "path-oram") path_oram.emplace(table);
  Scanner scanner(table);
  PlainBpe plain(vocabulary);

  size_t bytes = encoder.bytes() + (path_oram ? path_oram->bytes() : 0);
  if (pools) bytes += pools->stats(0).copies * pools->stats(0).copy_bytes;
  std::cout << bytes << '\n';

  for (int i = 4; i < count; ++i) {
    const std::string text = read_file(arguments[i]);
    const PaddedText input = {{reinterpret_cast<const u8*>(text.data()), text.size()}, {}};
    if (pools) pools->wait_ready();
    const std::clock_t cpu = std::clock();
    const auto start = std::chrono::steady_clock::now();
    std::vector<u32> ids;
    std::vector<double> ready;
    auto collect = [&](const std::vector<u32>& more) {
      ids.insert(ids.end(), more.begin(), more.end());
      const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
      ready.resize((ids.size() + chunk - 1) / chunk, elapsed.count());
    };
    auto encode = [&](Reader&& reader) {
      for (Encoding encoding(encoder, input, false); !encoding.done();) {
        collect(encoding.advance(chunk, reader));
      }
    };
    if (scheme == "unprotected") collect(plain.encode(encoder, input));
    if (scheme == "linear-scan") encode(std::move(scanner));
    if (path_oram) encode(std::move(*path_oram));
    if (pools) encode(Lease(*pools, 0)), pools->wait_ready();

    std::cout << "{\"cpu\":" << double(std::clock() - cpu) / CLOCKS_PER_SEC << ",\"ready\":";
    print_list(ready);
    std::cout << ",\"ids\":";
    print_list(ids);
    std::cout << "}\n";
  }
}
