"""The driver's key exchange, built in user space: ours, and Linux's own as the control."""

import subprocess

import pytest

from tests.audit.traces import differing
from tests.driver import exchange
from tests.driver.exchange import GPU, KEYS, ORDER, RECIPE, expected, point, request, run

PRIME = 2**384 - 2**128 - 2**96 + 2**32 - 1
HEADERS = [f"linux/{name}.h" for name in ("module", "random", "string")] + ["crypto/ecdh.h"]


def build_ours(folder, module=RECIPE / "p384.c"):
    exchange.unpack("driver", "bearssl", folder, "*/src", "*/inc")
    sources = [f"src/{name}.c" for name in (RECIPE / "bearssl.txt").read_text().split()]
    flags = "-Iinc", "-Isrc", "-DBR_AES_X86NI=0", "-DBR_SSE2=0", "-DBR_RDRAND=0", *exchange.OURS
    headers = [*HEADERS, "crypto/internal/ecc.h"]
    return exchange.link(folder, module, *sources, *flags, headers=headers)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return build_ours(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def linux(tmp_path_factory):
    folder = tmp_path_factory.mktemp("linux")
    members = "*/crypto/ecc.c", "*/crypto/ecc_curve*.h", "*/include/crypto/internal/ecc.h"
    exchange.unpack("tests", "linux", folder, *members)
    more = [f"linux/{name}.h" for name in ("slab", "swab", "fips", "ratelimit", "unaligned")]
    headers = [*HEADERS, *more, "linux/types.h", "crypto/rng.h"]
    return exchange.link(folder, "crypto/ecc.c", "-Iinclude", headers=headers)


def test_it_agrees_with_openssl(ours):
    keys = [*KEYS, 1, ORDER - 1]
    assert run(ours, *map(request, keys)) == list(map(expected, keys))


@pytest.mark.parametrize("draw", [0, ORDER, 2**384 - 1])
def test_a_draw_that_is_no_key_is_drawn_again(ours, draw):
    assert run(ours, request(draw, second_draw=KEYS[0])) == [expected(KEYS[0])]


def test_only_points_on_the_curve_are_taken(ours):
    x, y = point(GPU)[:48], point(GPU)[48:]
    # (0, root) is on the curve, so (PRIME, root) fails only by its range.
    b = (int.from_bytes(y) ** 2 - int.from_bytes(x) ** 3 + 3 * int.from_bytes(x)) % PRIME
    root = pow(b, (PRIME + 1) // 4, PRIME).to_bytes(48)
    peers = [bytes(48) + root, PRIME.to_bytes(48) + root, y + x, x + root, bytes(96), b"\xff" * 96]
    taken = [bool(result) for result in run(ours, *(request(KEYS[0], peer) for peer in peers))]
    assert taken == [True] + [False] * 5


def test_another_curve_is_refused(ours):
    assert run(ours, request(KEYS[0], curve=2)) == [b""]


def test_a_module_that_computes_wrongly_does_not_start(tmp_path):
    source = (RECIPE / "p384.c").read_text()
    (tmp_path / "wrong.c").write_text(source.replace("(secret, point + 1,", "(secret, point + 2,"))
    with pytest.raises(subprocess.CalledProcessError):
        run(build_ours(tmp_path, "wrong.c"), request(KEYS[0]))


def test_all_keys_give_the_same_trace(tracer, ours):
    traces = exchange.trace(tracer, ours, list(map(request, KEYS)))
    assert differing(traces) == []
    assert {b"br_ec_keygen", b"br_i31_montymul"} <= set(traces[0].accesses["function"])


@pytest.mark.full
def test_linuxs_own_gives_the_same_bytes(linux):
    assert run(linux, request(KEYS[0], byteorder="little")) == [expected(KEYS[0])]


@pytest.mark.full
def test_linuxs_own_trace_follows_the_key(tracer, linux):
    keys = KEYS[0], KEYS[0], KEYS[1]
    first, again, other = exchange.trace(tracer, linux, [request(key) for key in keys])
    assert differing([first, again]) == []
    found = differing([first, other])
    assert found[0] == "a branch"
    assert any(function.startswith("vli_") for function in found)
