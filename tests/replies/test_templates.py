"""Every real template renders as in transformers, and its own calls are read or it is refused."""

import re

import pytest

from otro_client.conversation import Call, Conversation, Turn
from otro_client.templates import variables
from otro_client.templates.fitting import render_fitted
from otro_client.templates.template import ChatTemplate
from otro_protocol.wire import ApiError
from tests.data import data_path
from tests.gateway.conversations import render_as_transformers
from tests.replies.replying import (
    LIST,
    MARKER,
    NOTE,
    QUESTION,
    card_of,
    compose,
    marked,
    parse_at_any_split,
)

ARGUMENTS = {"count": 3, "done": True, "tags": ["a", "b c"], "text": "Buy milk", "zip": "0150"}
CALL = Turn("assistant", calls=(Call("abcdefgh1", "save_note", ARGUMENTS),))
RESULT = Turn("tool", "Saved", answers="abcdefgh1")
CHATS = [
    Conversation((Turn("system", "Be brief."), QUESTION)),
    Conversation((QUESTION, Turn("assistant", "How?", reasoning="Hm."), Turn("user", "By date."))),
    Conversation((QUESTION, CALL, RESULT), (NOTE, LIST)),
]
REFUSED = {
    # Their calls have a form that we don't read.
    "CohereForAI-c4ai-command-r-plus-tool_use",
    "GigaChat3-10B-A1.8B",
    "meetkai-functionary-medium-v3.2",
    # They never tell the model of `tools`.
    "HuggingFaceTB-SmolLM3-3B",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-ai-DeepSeek-V3.1",
    "fireworks-ai-llama-3-firefunction-v2",
    "google-gemma-2-2b-it",
    "microsoft-Phi-3.5-mini-instruct",
    # It fails in transformers too.
    "MiroThinker",
}


def real_cards():
    for path in sorted(data_path("templates").glob("*.jinja")):
        source = path.read_text()
        yield path.stem, card_of(source, MARKER.findall(source))


def as_transformers(card, chat, add_generation_prompt=True):
    source, messages = card.chat_templates["default"], variables.messages(chat)
    return render_as_transformers(
        source, card, messages, variables.tools(chat), add_generation_prompt
    )


def test_text_and_control_tokens_are_those_of_transformers():
    rendered = 0
    for name, card in real_cards():
        template = ChatTemplate(card.chat_templates["default"], card)
        tokens = "|".join(map(re.escape, sorted(card.control_tokens, key=len, reverse=True)))
        for chat in CHATS:
            try:
                text = as_transformers(card, chat)
            except Exception:
                with pytest.raises(ApiError):
                    template.render_conversation(chat)
                continue
            rendering = render_fitted(template, chat)
            # Some templates tell the time.
            assert re.sub(r"\d\d:\d\d", "", rendering.text) == re.sub(r"\d\d:\d\d", "", text), name
            assert rendering.controls == [token.span() for token in re.finditer(tokens, text)], name
            rendered += 1
    assert rendered >= 140


def test_a_templates_own_call_is_read_or_tools_are_refused():
    refused, read = set(), set()
    for name, card in real_cards():
        try:
            composed = compose(card)
        except ApiError as error:
            assert error.code in ("unsupported_parameter", "template_error")  # noqa: PT017
            refused.add(name)
            continue
        try:
            turn = as_transformers(card, Conversation((QUESTION, CALL), (NOTE, LIST)), False)
        except Exception:
            continue
        turn, prompt = (
            text.rpartition(QUESTION.text)[2]
            for text in (turn, as_transformers(card, Conversation((QUESTION,), (NOTE, LIST))))
        )
        if "Buy milk" in turn:
            # The turn's last marker is the end token, which is no part of a reply.
            reply = re.sub(r"<\|(call|eot_id)\|>$", "", turn.removeprefix(prompt))
            assert parse_at_any_split(composed, marked(reply, card))[2] == [
                ("save_note", ARGUMENTS)
            ], name
            read.add(name)
    assert refused == REFUSED
    assert len(read) >= 36
