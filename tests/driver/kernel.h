// As much of Linux as its crypto/ecc.c and our p384.c need to run in user space.
#pragma once
#include <endian.h>
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8;
typedef uint32_t u32;
typedef unsigned long long u64, __be64;

#define __init
#define __force
#define EXPORT_SYMBOL(name)
#define MODULE_DESCRIPTION(text)
#define MODULE_LICENSE(text)
#define module_init(function) \
  int init_module(void) { return function(); }

#define ARRAY_SIZE(array) (sizeof(array) / sizeof *(array))
#define DIV_ROUND_UP(a, b) (((a) + (b) - 1) / (b))
#define DIV_ROUND_UP_POW2 DIV_ROUND_UP
#define fips_enabled 0
#define WARN_ON(condition) (condition)
#define pr_err_ratelimited(...)
#define max(a, b) ((a) > (b) ? (a) : (b))
#define be64_to_cpu be64toh
#define get_unaligned_be64(address) be64toh(*(const u64*)(address))
#define get_unaligned_le64(address) (*(const u64*)(address))

#define kmalloc(size, flags) malloc(size)
#define kfree free
#define kfree_sensitive free
#define memzero_explicit explicit_bzero

void get_random_bytes(void* out, size_t size);
int wait_for_random_bytes(void);
#define crypto_get_default_rng() 0
#define crypto_put_default_rng()
#define crypto_rng_get_bytes(rng, out, size) (get_random_bytes(out, size), 0)

#define ECC_CURVE_NIST_P192 1
#define ECC_CURVE_NIST_P256 2
#define ECC_CURVE_NIST_P384 3
#define ECC_CURVE_NIST_P521 4

int ecc_gen_privkey(unsigned curve, unsigned digits, u64* private_key);
int ecc_make_pub_key(unsigned curve, unsigned digits, const u64* private_key, u64* public_key);
int crypto_ecdh_shared_secret(unsigned curve, unsigned digits, const u64* private_key,
                              const u64* public_key, u64* secret);
