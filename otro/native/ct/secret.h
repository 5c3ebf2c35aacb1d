// How the core says what is secret. Read this before the other headers.
//
// A secret is anything computed from a tenant's text or ids, or from an ORAM's keys. It may never
// choose a branch or an address, or be an operand of a division. An argument, a result or a member
// is secret if its type is one of these, and public otherwise:
//
//   Secret<T>           A T whose value is secret. Of an array, a span or a pointer, the elements
//                       are secret, and their number and address are public.
//   Mask, Masks         One secret truth value, or eight: all ones for true, and zero for false.
//   Words, Bytes        Secrets side by side in a vector register.
//   Batch               Thirty-two secret words.
//   Cells, Bits         Arrays of secrets, whose size is public.
//
// So every size_t and every bool is public. A struct or class marks its own members. A public value
// may be passed where a secret is expected; the only way back is `declassify`, in ct/declassify.h.
//
// A function's comment gives the bounds on its arguments. Those on secrets are the caller's to
// keep, because testing one would be a branch.
//
// Secret and Mask are aliases: they tell the reader, and the compiler does not enforce them. What
// enforces the rule is tests/native, which checks the machine code under memcheck and by its trace.
#pragma once

#include <cstdint>

namespace otro {

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;

template <class T>
using Secret = T;

using Mask = Secret<u32>;

}  // namespace otro
