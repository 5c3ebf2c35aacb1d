// Makes a key and a shared secret as NVIDIA's driver does, once for each request on its input.
// The input and the marks are those of otro_audit's tracer.
#include <asm/prctl.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "kernel.h"

enum { kDigits = 6 };

void fork_each(unsigned count);
int init_module(void);

static struct {
  u64 curve, peer[2 * kDigits], random[2][kDigits];
} request;
static unsigned draws;

void get_random_bytes(void* out, size_t size) { memcpy(out, request.random[draws++], size); }

int wait_for_random_bytes(void) { return 0; }

// What Linux's compiler flags make a finished module call.
void __fortify_panic(void) { abort(); }
asm(".text\n"
    ".globl __fentry__, __x86_return_thunk, __x86_indirect_thunk_rax\n"
    "__fentry__: __x86_return_thunk: ret\n"
    "__x86_indirect_thunk_rax: jmp *%rax");

static unsigned read_length(void) {
  u32 length;
  if (read(0, &length, sizeof length) != sizeof length) abort();
  return be32toh(length);
}

int main(void) {
  static u64 canary[8], private_key[kDigits];
  static struct {
    u64 public_key[2 * kDigits], secret[kDigits];
  } result;

  syscall(SYS_arch_prctl, ARCH_SET_GS, canary);  // Where a finished module looks for it.
#ifdef OURS
  if (init_module()) return 1;
#endif
  access("otro-tracer:instrument", F_OK);
  fork_each(read_length());
  if (read(0, &request, read_length()) != sizeof request) abort();

  access("otro-tracer:begin", F_OK);
  const bool failed =
      ecc_gen_privkey(request.curve, kDigits, private_key) ||
      ecc_make_pub_key(request.curve, kDigits, private_key, result.public_key) ||
      crypto_ecdh_shared_secret(request.curve, kDigits, private_key, request.peer, result.secret);
  access("otro-tracer:end", F_OK);

  for (size_t i = 0; !failed && i < sizeof result; ++i) printf("%02x", ((u8*)&result)[i]);
  puts("");
}
