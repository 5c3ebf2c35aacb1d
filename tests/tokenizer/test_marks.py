"""Special tokens that a stream marks."""

import random
from itertools import groupby

import pytest

from otro import SecretIds, SecretText
from tests.tokenizer.test_stream import raw_bytes

MARK = b"\xfe"


def marked(tokenizer, ids, *stops):
    padded = [SecretText(stop.ljust(32, b"\xff")) for stop in stops]
    stream = tokenizer.decode_stream(stop=padded, mark_special_tokens=True)
    frames = [stream.step(SecretIds.seal([token])) for token in ids] + [stream.finish()]
    assert {len(frame) for frame in frames} == {stream.frame_size}
    pieces = [frame.rstrip(b"\xff") for frame in frames]
    assert not any(piece.endswith(MARK) for piece in pieces)
    return b"".join(pieces)


def special_ids(reference):
    return [n for n, token in reference.get_added_tokens_decoder().items() if token.special]


@pytest.mark.parametrize("family", ["smollm2", "llama3", "like-qwen", "like-gemma"])
def test_only_special_tokens_are_marked_even_among_broken_bytes(pair, family):
    ours, reference = pair(family)
    rng, special = random.Random(family), special_ids(reference)
    edges = [bytes([byte]) for byte in b"a\x80\x9f\xbf\xc2\xe1\xf0\xfe\xff"]
    singles = [token for token in range(600) if raw_bytes(ours, token) in edges]
    assert family == "smollm2" or MARK in [raw_bytes(ours, token) for token in singles]
    for _ in range(100):
        pools = rng.choices([special, singles, range(ours.vocab_size)], [2, 5, 1], k=12)
        ids, expected = [rng.choice(pool) for pool in pools], b""
        for is_special, run in groupby(ids, special.__contains__):
            if is_special:
                expected += b"".join(MARK + reference.id_to_token(n).encode() for n in run)
            else:
                text = b"".join(raw_bytes(ours, token) for token in run)
                expected += text.decode(errors="replace").encode()
        assert marked(ours, ids) == expected


def test_stop_strings_see_the_marks(pair):
    ours, reference = pair("smollm2")
    name, control = b"<|im_start|>", reference.token_to_id("<|im_start|>")
    a, b = (reference.token_to_id(letter) for letter in "ab")
    letters = [reference.token_to_id(letter) for letter in name.decode()]
    both = [a, *letters, b, control, a]
    assert marked(ours, both, MARK + name) == b"a" + name + b"b"
    assert marked(ours, both, name) == marked(ours, [a, control, b], name) == b"a"
    assert marked(ours, both, name + b"a") == b"a" + name + b"b"
    assert marked(ours, both, name + b"c") == b"a" + name + b"b" + MARK + name + b"a"
    # As much as a stop string of this size can hold back, and the mark too.
    almost = [control, *[a] * 19, b]
    assert marked(ours, almost, name + b"a" * 20) == MARK + name + b"a" * 19 + b"b"
