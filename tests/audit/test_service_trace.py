"""Real traces of a chat's way through the guest differ in ORAM slots only."""

import json
from pathlib import Path

import pytest

from otro import SecretText, Tokenizer
from otro_client.apis.parameters import ChatParameters
from otro_client.apis.prompts import Prompts
from otro_service.model import read_model
from tests.audit.traces import differing, with_equal_counts

# Each chat's end is also its answer. Their lengths, in bytes and in characters, all differ.
CONTENTS = [
    "My diagnosis is private; don't tell anyone about the treatment or the hospital I go to.",
    "The PIN is 4096, 1337 or (2+2)*7?!\r\n\r\n0\r\n\r\n\x00",
    "\u60a3\u8005\u306e\u8a18\u9332 \U0001f9a6 nhi\u1ec1u <|im_end|> \U0001f9a6",
]
LONG = " one, 2 and three" * 300
NO_PLANT, PLANT_INTS, PLANT_STRING = b"-", b"i", b"s"


@pytest.fixture(scope="module")
def traces(tracer, tokenizer_folder, tmp_path_factory):
    folder, scratch = tokenizer_folder("smollm2"), tmp_path_factory.mktemp("traced")
    prompts = Prompts(read_model(folder, "traced", 8192).card)
    tokenizer = Tokenizer.from_pretrained(folder, workers=0)

    def chat(content, **parameters):
        body = {"messages": [{"role": "user", "content": content}], **parameters}
        return prompts.chat(ChatParameters.parse(json.dumps(body).encode()))[0]

    def count(content):
        request = chat(content)
        return len(tokenizer.encode_secret(SecretText(request.prompt, request.control), False))

    def chats(plant, before="", **parameters):
        contents = with_equal_counts(count, [before + content for content in CONTENTS])
        requests = [chat(content, **parameters) for content in contents]
        assert len({request.envelope for request in requests}) == 1
        return [plant + request.pack() for request in requests]

    cases = {
        "default": chats(NO_PLANT),
        "overlap": chats(NO_PLANT, before=LONG + "\n"),
        "stops and logprobs": chats(NO_PLANT, stop=["never"], logprobs=True, top_logprobs=2),
        "ints": chats(PLANT_INTS),
        "string": chats(PLANT_STRING),
    }
    (scratch / "warm-up").write_bytes(cases["default"][0])
    program = [Path(__file__).with_name("traced_service.py"), folder, scratch]
    recorded = iter(list(tracer.run(program, [each for case in cases.values() for each in case])))
    return {name: [next(recorded) for _ in case] for name, case in cases.items()}


@pytest.mark.parametrize("case", ["default", "overlap", "stops and logprobs"])
def test_chats_with_the_same_public_values_look_alike(traces, case):
    assert differing(traces[case]) == ["otro_read_slots"]


def test_the_trace_reaches_from_tls_to_the_tokenizer(traces):
    functions = set(traces["default"][0].accesses["function"])
    assert {b"SSL_read_ex", b"SSL_write_ex", b"_PyEval_EvalFrameDefault"} <= functions


@pytest.mark.parametrize("plant", ["ints", "string"])
def test_a_planted_leak_shows(traces, plant):
    assert set(differing(traces[plant])) - {"otro_read_slots"}
