"""Conversations that coding agents send, on templates that would refuse them as they are."""

import re
from dataclasses import replace

import pytest

from otro_client.conversation import Call, Conversation, Tool, Turn
from otro_client.requests.composer import Composer
from otro_client.templates import variables
from otro_client.templates.template import ChatTemplate
from otro_protocol.wire import ApiError
from tests.gateway.conversations import render_jinja_template
from tests.replies.replying import LIST, MARKER, NOTE, QUESTION, card_of, real_template
from tests.replies.test_templates import REFUSED, real_cards

CALLS = tuple(Call(f"call_{n}_long_id", "save_note", {"text": f"Note {n}"}) for n in (1, 2))
AGENT = (
    Turn("system", "First rule"),
    Turn("system", "Second rule"),
    Turn("user", "Context"),
    QUESTION,
    Turn("assistant", calls=CALLS),
    *(Turn("tool", f"Saved {n}", answers=call.id) for n, call in enumerate(CALLS)),
    Turn("system", "Last rule"),
)
TEXTS = [turn.text for turn in AGENT] + ["Note 1", "Note 2"]


def composer(name):
    source = real_template(name)
    return Composer(card_of(source, MARKER.findall(source)))


@pytest.mark.parametrize(
    "name",
    [
        "Qwen3.5-4B",
        "GLM-4.7-Flash",
        "google-gemma-4-31B-it",
        "meta-llama-Llama-3.1-8B-Instruct",
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "openai-gpt-oss-120b",
    ],
)
def test_nothing_of_an_agents_conversation_is_lost(name):
    text = composer(name).render(Conversation(AGENT, (NOTE, LIST))).text
    # That model makes one call at a time, and its template shows no more.
    assert [part for part in TEXTS if part not in text] == ["Note 2"] * ("gpt-oss" in name)


def test_ids_are_shortened_for_a_template_that_insists():
    text = composer("mistralai-Mistral-Nemo-Instruct-2407").render(Conversation(AGENT[3:7])).text
    assert re.findall(r'"id": "(\w{9})"', text) == re.findall(r'"call_id": "(\w{9})"', text) != []


@pytest.mark.parametrize("begun", ["First, I", "First, "])
@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "meta-llama-Llama-3.1-8B-Instruct"])
def test_a_continued_message_is_rendered_as_in_transformers(name, begun):
    chat, composing = (
        Conversation((QUESTION, Turn("assistant", begun)), continues=True),
        composer(name),
    )
    (expected,), _ = render_jinja_template(
        [variables.messages(chat)],
        chat_template=real_template(name),
        continue_final_message=True,
        **composing.card.template_tokens,
    )
    assert composing.render(chat).text == expected


def test_only_the_assistant_can_be_continued():
    with pytest.raises(ApiError, match="assistant"):
        composer("Qwen-Qwen3-0.6B").render(Conversation((QUESTION,), continues=True))


@pytest.mark.parametrize(
    ("name", "effort", "words"),
    [
        ("openai-gpt-oss-120b", "minimal", "Reasoning: low"),
        ("openai-gpt-oss-120b", "none", "Reasoning: low"),
        ("openai-gpt-oss-120b", "high", "Reasoning: high"),
        ("Qwen-Qwen3-0.6B", "none", "</think>"),
        ("google-gemma-4-31B-it", "low", "<|think|>"),
    ],
)
def test_an_effort_becomes_what_the_template_knows(name, effort, words):
    assert words in composer(name).render(Conversation((QUESTION,), effort=effort)).text
    assert words not in composer(name).render(Conversation((QUESTION,))).text


@pytest.mark.parametrize("said", ["Hi", "[ARGS]", "[1] <|bos|>"])
def test_a_lost_control_token_is_noticed_whatever_the_tenant_says(said):
    def render(source):
        card = card_of(source + "{{ messages[0].content }}", ["[ARGS]"])
        return ChatTemplate(card.chat_templates["default"], card).render_conversation(
            Conversation((Turn("user", said),))
        )

    with pytest.raises(ApiError, match=r"builds \[ARGS\]"):
        render("{{ '[args]' | upper }}")
    assert render("{{ '[ARGS]' + 'a' | safe + '<' }}").controls == [(0, 6)]
    assert render("{{ '[ARGS]' + '<' | safe + '<' }}").text == "[ARGS]<&lt;" + said


def test_every_template_that_takes_tools_takes_its_models_reply_back():
    bare = (Tool("save_note"), Tool("undo", parameters={"type": "object"}))
    turns = (QUESTION, replace(AGENT[4], text="On it.", reasoning="Hm."), *AGENT[5:7])
    refusing = set()
    for name, card in real_cards():
        try:
            assert "Saved 1" in Composer(card).render(Conversation(turns, bare)).text, name
        except ApiError:
            refusing.add(name)
    # These two change a list, which transformers' sandbox forbids as well.
    assert refusing - REFUSED == {"Kimi-K2-Instruct", "Kimi-K2-Thinking"}
