// SPDX-License-Identifier: Apache-2.0 OR MIT OR GPL-2.0-only
//
// Constant-time P-384 for the key exchange between NVIDIA's driver and the GPU.
//
// The driver calls three functions of Linux's crypto/ecc.c, whose branches and addresses follow the
// private key. The build renames those calls to the functions here, which take the same arguments.
// Whatever their types say, keys, secrets and points (x, then y) are big-endian bytes.
#include <crypto/ecdh.h>
#include <crypto/internal/ecc.h>
#include <linux/module.h>
#include <linux/random.h>
#include <linux/string.h>

#include "bearssl_ec.h"

enum { kBytes = 48, kDigits = kBytes / sizeof(u64), kUncompressed = 4 };

typeof(ecc_gen_privkey) otro_ecc_gen_privkey;
typeof(ecc_make_pub_key) otro_ecc_make_pub_key;
typeof(crypto_ecdh_shared_secret) otro_crypto_ecdh_shared_secret;

static bool is_p384(unsigned int curve, unsigned int digits) {
  return curve == ECC_CURVE_NIST_P384 && digits == kDigits;
}

static void draw(const br_prng_class** self, void* out, size_t size) {
  get_random_bytes(out, size);
}

int otro_ecc_gen_privkey(unsigned int curve, unsigned int digits, u64* private_key) {
  static const br_prng_class linux_random = {.generate = draw};
  const br_prng_class* random = &linux_random;

  if (!is_p384(curve, digits)) return -EINVAL;
  if (wait_for_random_bytes()) return -EINTR;
  br_ec_keygen(&random, &br_ec_prime_i31, NULL, private_key, BR_EC_secp384r1);
  return 0;
}
EXPORT_SYMBOL(otro_ecc_gen_privkey);

int otro_ecc_make_pub_key(unsigned int curve, unsigned int digits, const u64* private_key,
                          u64* public_key) {
  u8 point[1 + 2 * kBytes];

  if (!is_p384(curve, digits)) return -EINVAL;
  br_ec_prime_i31.mulgen(point, (const u8*)private_key, kBytes, BR_EC_secp384r1);
  memcpy(public_key, point + 1, 2 * kBytes);
  return 0;
}
EXPORT_SYMBOL(otro_ecc_make_pub_key);

int otro_crypto_ecdh_shared_secret(unsigned int curve, unsigned int digits, const u64* private_key,
                                   const u64* public_key, u64* secret) {
  u8 point[1 + 2 * kBytes] = {kUncompressed};
  bool on_curve;

  if (!is_p384(curve, digits)) return -EINVAL;
  memcpy(point + 1, public_key, 2 * kBytes);
  // The curve's order is prime, so a point on it needs no other check.
  on_curve =
      br_ec_prime_i31.mul(point, sizeof point, (const u8*)private_key, kBytes, BR_EC_secp384r1);
  if (on_curve) memcpy(secret, point + 1, kBytes);
  memzero_explicit(point, sizeof point);
  return on_curve ? 0 : -EINVAL;
}
EXPORT_SYMBOL(otro_crypto_ecdh_shared_secret);

// If this fails the module does not load, and neither does the driver.
static int __init check_known_answer(void) {
  // What OpenSSL derives from two private keys whose bytes count from 0 and from 48.
  static const u8 known[kBytes] = {0xb8, 0x5c, 0xac, 0xb5, 0x03, 0x1b, 0xe9, 0x4a, 0xa1, 0x70,
                                   0x64, 0x6a, 0x60, 0x49, 0x94, 0xc2, 0x91, 0x8d, 0xd1, 0xe4,
                                   0xf4, 0x31, 0xb6, 0x3e, 0x89, 0x29, 0xcd, 0x2d, 0xe3, 0x4d,
                                   0xa6, 0xdd, 0xba, 0x6d, 0xe3, 0x2b, 0x45, 0xca, 0xab, 0x76,
                                   0xc0, 0x3e, 0x53, 0x7e, 0x60, 0xbc, 0x40, 0x07};
  const unsigned int curve = ECC_CURVE_NIST_P384;
  u64 keys[2][kDigits], point[2 * kDigits], secret[kDigits];

  for (size_t i = 0; i < sizeof keys; ++i) ((u8*)keys)[i] = i;
  if (otro_ecc_make_pub_key(curve, kDigits, keys[1], point) ||
      otro_crypto_ecdh_shared_secret(curve, kDigits, keys[0], point, secret) ||
      memcmp(secret, known, kBytes)) {
    return -EBADMSG;
  }
  point[0] ^= 1;
  return otro_crypto_ecdh_shared_secret(curve, kDigits, keys[0], point, secret) ? 0 : -EBADMSG;
}
module_init(check_known_answer);

MODULE_DESCRIPTION("Constant-time P-384 from BearSSL");
// Under any other, Linux would refuse the driver its GPL-only symbols for depending on this module.
MODULE_LICENSE("Dual MIT/GPL");
