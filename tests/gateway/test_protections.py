"""What a request asks the guest to hide, and what it refuses to send to one that can't."""

import asyncio

import httpx
import pytest

from otro_base.errors import UsageError
from otro_client.conversation import Conversation, Tool
from otro_client.requests.composer import Composer
from otro_client.requests.generation import Defaults, Generation
from otro_client.requests.lengths import HiddenLengths
from otro_client.session.guest import GuestClient
from otro_protocol import automaton, features, wire
from otro_protocol.features import Feature
from otro_protocol.wire import AnswerHead, ApiError, Frame, FrameKind
from tests.replies.families import FAMILIES
from tests.replies.replying import QUESTION

NEW, OLD = FAMILIES["Hermes"].card(False), FAMILIES["Hermes"].card(False, features=())
HIDDEN = HiddenLengths()
OBJECT = {"type": "object"}
STRICT = Tool("f", parameters=OBJECT, strict=True)


def request(card=NEW, defaults=None, chat=None, **generation):
    conversation = Conversation((QUESTION,), **chat or {})
    return Composer(card, defaults).chat(conversation, Generation(**generation)).request


def refusal(*arguments, **options):
    with pytest.raises(ApiError) as caught:
        request(*arguments, **options)
    return caught.value.status, caught.value.code


@pytest.mark.parametrize(
    "chat",
    [
        {"answer_schema": OBJECT},
        {"tools": (STRICT,)},
        {"tools": (Tool("f"),), "must_call": True},
        {"tools": (Tool("f"),), "answer_schema": OBJECT},
    ],
)
@pytest.mark.parametrize("allows_unsafe", [False, True])
def test_a_schema_travels_as_a_table_even_if_the_unsafe_way_is_allowed(chat, allows_unsafe):
    sent = request(chat=chat, unsafe_structured_output=allows_unsafe)
    assert (len(sent.grammar) in automaton.SIZES, sent.unsafe_schema) == (True, b"")


def test_a_guest_without_grammars_gets_a_schema_only_by_the_opt_in():
    assert refusal(OLD, chat={"answer_schema": OBJECT}) == (400, "opt_in_required")
    sent = request(OLD, chat={"answer_schema": OBJECT}, unsafe_structured_output=True)
    assert (wire.unpad(sent.unsafe_schema), sent.grammar) == ('{"type": "object"}', b"")
    assert not features.relied_on(sent.envelope)
    assert refusal(OLD, chat={"tools": (STRICT,)}) == (501, "unsupported_by_guest")


def test_biases_have_one_size():
    one, many = (request(logit_bias=dict.fromkeys(range(n), 1.0)) for n in (1, 300))
    assert one.envelope == many.envelope
    assert one.envelope.hide_biases
    assert request(OLD, logit_bias={5: 1.0}).biases == wire.BIAS.pack(5, 1.0)


def test_prompts_of_one_bucket_have_one_envelope():
    def envelope(prompt, lengths):
        generation = Generation(hide_lengths=lengths, cache_key="mine")
        return Composer(NEW).completion(prompt, generation).request.envelope

    assert envelope([1], HIDDEN) == envelope([1] * 64, HIDDEN) != envelope([1] * 65, HIDDEN)
    coarse = HiddenLengths(prompt=1024)
    assert envelope("a", coarse) == envelope("a" * 4096, coarse) != envelope("a" * 4097, coarse)
    assert (envelope("a", HIDDEN).cache_key, envelope("a", HIDDEN).overlap) == (None, False)
    assert envelope("a", HiddenLengths(prompt="exact")).cache_key


def test_lengths_are_hidden_or_nothing_is_sent():
    assert refusal(OLD, hide_lengths=HIDDEN) == (501, "unsupported_by_guest")
    answers_only = NEW.model_copy(update={"features": (Feature.HIDDEN_ANSWER_LENGTH,)})
    assert refusal(answers_only, hide_lengths=HIDDEN) == (501, "unsupported_by_guest")
    assert request(answers_only, hide_lengths=HiddenLengths(prompt="exact")).envelope.answer_buckets
    always = Defaults(hide_lengths=HIDDEN)
    assert request(NEW, always).envelope.prompt_buckets
    assert refusal(NEW, always, hide_lengths=False) == (400, "invalid_value")
    beyond = {"answer_schema": {"uniqueItems": True}}
    assert refusal(NEW, always, beyond, unsafe_structured_output=True) == (400, "invalid_value")
    assert refusal(hide_lengths=HiddenLengths(answer="fixed")) == (400, "invalid_value")


def test_buckets_from_a_command_line():
    assert HiddenLengths.parse("prompt=256, answer=fixed") == HiddenLengths(
        prompt=256, answer="fixed"
    )
    for wrong in ("prompt=4", "answer=exact", "256", "answers=64"):
        with pytest.raises(UsageError):
            HiddenLengths.parse(wrong)


class SlowGuest:
    """Answers "ab" at once, and sends one more frame whenever it is let."""

    def __init__(self, kinds):
        self.kinds, self.sent, self.let = kinds, 0, asyncio.Semaphore(3)
        self.hung_up = asyncio.Event()
        transport = httpx.MockTransport(lambda _: httpx.Response(200, stream=Body(self)))
        client = GuestClient(httpx.AsyncClient(transport=transport, base_url="http://guest"))
        self.events = client.generate(request(hide_lengths=HiddenLengths(answer=8)))


class Body(httpx.AsyncByteStream):
    def __init__(self, guest):
        self.guest = guest

    async def __aiter__(self):
        yield (head := AnswerHead(1, 0, 0, prompt_tokens=5)).pack()
        for kind in self.guest.kinds:
            await self.guest.let.acquire()
            self.guest.sent += 1
            yield head.pack_frame(Frame(kind, text=b"a"))

    async def aclose(self):
        self.guest.hung_up.set()


PADDED = [FrameKind.TOKEN, FrameKind.TOKEN, FrameKind.STOP, *[FrameKind.PADDING] * 6]


def test_the_text_comes_at_once_and_the_end_at_the_edge():
    async def run():
        guest = SlowGuest(PADDED)
        early = [await anext(guest.events) for _ in range(3)]
        assert [(e.text, e.is_token, e.finish) for e in early[1:]] == [
            ("a", True, None),
            ("a", False, None),
        ]
        for _ in PADDED:
            guest.let.release()
        end = await anext(guest.events)
        assert (end.finish, end.text, guest.sent) == ("stop", "", len(PADDED))

    asyncio.run(run())


@pytest.mark.parametrize("kinds", [PADDED, [FrameKind.TOKEN] * 100])
def test_a_caller_that_leaves_is_not_seen_to_before_the_next_edge(kinds):
    async def run():
        guest = SlowGuest(kinds)
        await anext(guest.events)
        await guest.events.aclose()
        for _ in kinds:
            guest.let.release()
        await guest.hung_up.wait()
        assert guest.sent == 9

    asyncio.run(run())
