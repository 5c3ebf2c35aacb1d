// Finds the merge of two symbols with exactly one read of a table.
//
// A pair is recoded, without loss, as its right symbol and a `check`. The check picks a bucket, the
// bucket's scanned one-byte pilot picks an offset, and the entry is at right + offset. Pilots are
// chosen so that no two merges meet. An entry's place and check give back its pair, so storing the
// check is enough for an exact answer.
#pragma once

#include <span>

#include "ct/scan.h"
#include "model/vocabulary.h"

namespace otro {

class PairTable {
 public:
  // All left and right symbols, here and in `find`, are below `symbols`.
  PairTable(std::span<const Merge> merges, size_t symbols);

  const Table& entries() const { return entries_; }
  size_t bytes() const { return entries_.bytes() + pilots_.bytes(); }

  // The merged symbols of the first `count` pairs, or kNoSymbol. `count` is at most kBatch, and
  // `reader` reads entries(). The table is public; which pairs are looked up is not.
  Batch find(const Batch& left, const Batch& right, size_t count, Reader& reader) const;

 private:
  template <class T>
  Secret<T> check_of(Secret<T> left, Secret<T> right) const;
  template <class T>
  Secret<T> bucket_of(Secret<T> check) const;
  template <class T>
  Secret<T> offset_of(Secret<T> check, Secret<T> pilot) const;
  bool place(std::span<const Merge> merges);

  u32 check_bits_, size_, buckets_;
  Table pilots_, entries_;
};

}  // namespace otro
