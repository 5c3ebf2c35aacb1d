"""The checks that stop the build of a driver that would compile, load and then misbehave."""

import subprocess

import pytest

from tests.driver.exchange import RECIPE

# The cryptography that drivers 550 and 595 import once their key exchange is ours.
IMPORTS = {
    *("otro_ecc_gen_privkey", "otro_ecc_make_pub_key", "otro_crypto_ecdh_shared_secret"),
    *("ecc_get_curve", "ecc_is_pubkey_valid_full", "mpi_powm", "get_random_bytes"),
    *("crypto_alloc_aead", "crypto_alloc_shash", "crypto_alloc_akcipher"),
}
# What libcuda 595 names.
NEEDED = [
    *("libnvidia-gpucomp.so.595.45.04", "libnvidia-nvvm.so.4", "libnvidia-nvvm70.so.4"),
    *("libnvidia-pkcs11-openssl3.so.595.45.04", "libnvidia-ptxjitcompiler.so.1"),
    "libnvidia-tileiras.so.595.45.04",
]
UNNEEDED = ["libcuda.so.1.1.debug", "libcudadebugger.so.1", "libnvidia-pkcs11.so.595.45.04"]


def complaint(script, path):
    result = subprocess.run(["bash", RECIPE / script, path], capture_output=True, text=True)
    assert bool(result.returncode) == bool(result.stdout), result.stderr
    return result.stdout


def complaint_about_imports(symbols, folder):
    source = "".join(f".quad {symbol}\n" for symbol in symbols)
    subprocess.run(["as", "-o", folder / "nvidia.ko"], input=source.encode(), check=True)
    return complaint("check-imports.sh", folder / "nvidia.ko")


def test_the_imports_that_were_read_pass(tmp_path):
    assert not complaint_about_imports(IMPORTS, tmp_path)


def test_stubs_stop_the_build(tmp_path):
    assert "is stubs" in complaint_about_imports({"get_random_bytes"}, tmp_path)


@pytest.mark.parametrize(
    "symbol", ["ecc_make_pub_key", "crypto_ecdh_shared_secret", "crypto_alloc_kpp", "aes_expandkey"]
)
def test_a_call_to_linuxs_own_stops_the_build(tmp_path, symbol):
    assert f"calls {symbol} in Linux" in complaint_about_imports({*IMPORTS, symbol}, tmp_path)


@pytest.mark.parametrize("missing", [None, *NEEDED])
def test_each_library_that_libcuda_names_must_be_there(tmp_path, missing):
    (tmp_path / "libcuda.so.595.45.04").write_text("\0".join(["libcuda.so.1", *NEEDED, *UNNEEDED]))
    (tmp_path / "libcuda.so.1").symlink_to("libcuda.so.595.45.04")
    for name in set(NEEDED) - {missing}:
        (tmp_path / name).touch()
    said = complaint("check-libraries.sh", tmp_path)
    assert f"names {missing}." in said if missing else not said
