# Fails unless the modules in the arguments use only cryptography that docs/driver.md describes.
set -euo pipefail
imports=$(nm --undefined-only --format=just-symbols "$@" | sort -u)

# If one of its configure tests fails, the driver compiles stubs that call none of these.
for symbol in otro_{ecc_gen_privkey,ecc_make_pub_key,crypto_ecdh_shared_secret} \
    crypto_alloc_{aead,shash}; do
    if ! grep -qx "$symbol" <<<"$imports"; then
        echo "The driver does not call $symbol: its cryptography is stubs, or has changed."
        echo "Set a version of the driver that supports this kernel and that docs/driver.md names."
        exit 1
    fi
done

# Linux's own key exchanges and ciphers. Those that are let through see only public values, or are
# checked as the guest starts.
linux='(ecc|vli|aes|aesgcm|gf128mul|ghash|curve25519)_.*|crypto_(alloc|ecdh|dh)_.*'
read='ecc_(get_curve|is_pubkey_valid_full|digits_from_bytes)|crypto_alloc_(aead|shash|akcipher|sig)'
if unread=$(grep -xE "$linux" <<<"$imports" | grep -vxE "$read"); then
    echo "The driver calls" $unread "in Linux, which may show its keys to the host."
    echo "Set a version of the driver that docs/driver.md names."
    exit 1
fi
