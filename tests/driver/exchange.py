"""Links a key exchange into exchange.c, and runs or traces it."""

import os
import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

from cryptography.hazmat.primitives.asymmetric import ec

from otro_images.fetch import fetch
from otro_images.lock import read_lock
from otro_images.settings import read_settings
from tests.audit.traces import differing
from tests.data import REPOSITORY

HERE = Path(__file__).parent
RECIPE = REPOSITORY / "images/recipe/driver"
CACHES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
DOWNLOADS = Path(os.environ.get("OTRO_DOWNLOADS") or CACHES / "otro/downloads").resolve()

P384 = 3
ORDER = ec.SECP384R1().group_order
# Besides ordinary ones, those with the fewest and the most bits.
KEYS = [*(random.Random(seed).randrange(1, ORDER) for seed in range(2)), 2, 2**383 - 1, ORDER - 2]
FUNCTIONS = "ecc_gen_privkey", "ecc_make_pub_key", "crypto_ecdh_shared_secret"
OURS = ["-DOURS", *(f"-D{name}=otro_{name}" for name in FUNCTIONS)]


def private_key(number):
    return ec.derive_private_key(number, ec.SECP384R1())


def point(key):
    numbers = key.public_key().public_numbers()
    return numbers.x.to_bytes(48) + numbers.y.to_bytes(48)


GPU = private_key(random.Random("GPU").randrange(1, ORDER))


def request(key, peer=None, curve=P384, second_draw=1, byteorder="big"):
    """`key` is the first draw from the random generator."""
    draws = b"".join(draw.to_bytes(48, byteorder) for draw in (key, second_draw))
    return curve.to_bytes(8, "little") + (peer or point(GPU)) + draws


def expected(key):
    """The public key and the secret, as OpenSSL has them."""
    return point(private_key(key)) + GPU.exchange(ec.ECDH(), private_key(key).public_key())


def unpack(lock, name, folder, *members):
    (package,) = (p for p in read_lock(REPOSITORY / f"images/locks/{lock}.txt") if p.name == name)
    fetch([package], DOWNLOADS, read_settings(REPOSITORY))
    archive = DOWNLOADS / package.cached
    command = ["tar", "-xf", archive, "--strip-components=1", "--wildcards", *members]
    subprocess.run(command, cwd=folder, check=True)


def link(folder, *arguments, headers=()):
    """kernel.h takes the place of each of `headers`."""
    for header in headers:
        (folder / header).parent.mkdir(parents=True, exist_ok=True)
        (folder / header).write_text('#include "kernel.h"\n')
    sources = HERE / "exchange.c", REPOSITORY / "audit/otro_audit/fork_each.c"
    flags = "-O2", "-fno-strict-aliasing", "-no-pie", "-I.", f"-I{HERE}"
    subprocess.run(["gcc", *flags, *sources, *arguments, "-o", "exchange"], cwd=folder, check=True)
    return folder / "exchange"


def run(program, *requests):
    """For each request its public key and secret, or nothing if it was refused."""
    given = len(requests).to_bytes(4) + b"".join(len(r).to_bytes(4) + r for r in requests)
    output = subprocess.run(program, input=given, stdout=subprocess.PIPE, check=True).stdout
    return [bytes.fromhex(line) for line in output.decode().splitlines()]


def trace(tracer, program, requests):
    with mock.patch.object(sys, "executable", program):
        return list(tracer.run([], requests))


def check_module(tracer, module, folder):
    """Runs the very code of an otro_p384.ko, since a compiler may add branches of its own."""
    program = link(folder, module, *OURS)
    requests = list(map(request, KEYS))
    assert run(program, *requests) == list(map(expected, KEYS))
    assert differing(trace(tracer, program, requests)) == []
