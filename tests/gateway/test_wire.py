import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otro_client.apis.parameters import CompletionParameters
from otro_client.apis.prompts import Prompts
from otro_protocol import wire
from tests.gateway.test_template import CARD


def request(**body):
    (padded,) = Prompts(CARD, True).completion(
        CompletionParameters.parse(json.dumps(body).encode())
    )
    return padded


def test_buckets():
    lengths = [0, 256, 257, 2049, 4096, 4097, 9000, wire.MAX_PROMPT_BYTES]
    assert [wire.bucket(n) for n in lengths] == [256, 256, 512, 2304, 4096, 4608, 9216, 4 << 20]


@given(st.integers(0, wire.MAX_PROMPT_BYTES))
def test_a_bucket_wastes_at_most_an_eighth(length):
    size = wire.bucket(length)
    assert length <= size <= length + max(256, length / 8)
    assert wire.bucket(size) == size


def test_the_size_of_a_request_shows_buckets_only():
    short = request(prompt="a", stop="x")
    long = request(prompt="é" * 128, stop="y" * 32, temperature=0.123, prompt_cache_key="k")
    assert len(short.pack()) == len(long.pack())
    assert len(request(prompt="é" * 129, stop="x").pack()) == len(short.pack()) + 256


def test_the_largest_request_survives_the_wire():
    awkward = 0.1234567890123456e-5
    largest = request(
        prompt="x" * wire.MAX_PROMPT_BYTES,
        stop=["s" * wire.MAX_STOP_BYTES] * wire.MAX_STOPS,
        logit_bias={str(id_): -1.5 for id_ in range(wire.MAX_BIASES)},
        response_format={"type": "json_schema", "json_schema": {"schema": {"title": "t" * 65000}}},
        prompt_cache_key="key",
        seed=-(2**63),
        **dict.fromkeys(["top_p", "min_p", "presence_penalty", "frequency_penalty"], awkward),
    )
    packed = largest.pack()
    assert len(packed) + wire.MAX_PROMPT_BYTES // 8 <= wire.MAX_REQUEST_BYTES
    assert wire.Request.unpack(packed).pack() == packed


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda data: data[:100], "malformed_request"),
        (lambda data: data[:-1], "malformed_request"),
        (lambda data: data + b"x", "malformed_request"),
        (lambda data: data.replace(b'"n":1', b'"n":0'), "malformed_request"),
        (lambda data: data.replace(b":256", b":255")[:-1], "malformed_request"),
        (lambda data: data[:4] + b"\2" + data[5:], "unsupported_version"),
    ],
)
def test_a_damaged_request_is_refused(damage, code):
    with pytest.raises(wire.ApiError) as refusal:
        wire.Request.unpack(damage(request(prompt="hello").pack()))
    assert refusal.value.code == code


@pytest.mark.parametrize(
    ("half", "forbidden"),
    [
        ("otro_client.apis.app", {"otro.tokenizer", "otro_service", "tokenizers", "numpy"}),
        ("otro_service.boot.serve", {"jinja2", "otro_client"}),
    ],
)
def test_each_half_imports_nothing_of_the_others_work(half, forbidden):
    script = f"import sys, {half}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert half in modules
    assert not forbidden & set(modules)
