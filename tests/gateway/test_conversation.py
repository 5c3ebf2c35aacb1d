"""From OpenAI's chat, through the conversation, to what a template reads."""

import json

from otro_client.apis.chats import to_conversation
from otro_client.apis.parameters import ChatParameters
from otro_client.conversation import Call, Conversation, Tool, Turn
from otro_client.templates.template import ChatTemplate
from tests.gateway.test_template import CARD

SCHEMA = {"type": "object", "default": None}
CONVERSATION = Conversation(
    turns=(
        Turn("system", "Be\nbrief"),
        Turn("user", "Rain?", speaker="Ann"),
        Turn("assistant", reasoning="Look", calls=(Call("c1", "weather", {"city": "Oslo"}),)),
        Turn("tool", "Yes", answers="c1"),
    ),
    tools=(Tool("weather", parameters=SCHEMA),),
)
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


def call(arguments):
    return {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": arguments}}


def test_a_chat_becomes_a_conversation():
    parts = [{"type": "text", "text": text} for text in ("Be", "brief")]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "user", "content": "Rain?", "name": "Ann"},
        {"role": "assistant", "reasoning": "Look", "tool_calls": [call('{"city": "Oslo"}')]},
        {"role": "tool", "content": "Yes", "tool_call_id": "c1"},
    ]

    def translated(**more):
        body = json.dumps({"messages": messages, "tools": TOOLS, **more})
        return to_conversation(ChatParameters.parse(body.encode()))

    assert translated() == CONVERSATION
    assert translated(tool_choice="none") == Conversation(CONVERSATION.turns)


def test_a_template_reads_it_in_the_form_of_transformers():
    template = ChatTemplate("{{ [messages, tools] | tojson }}", CARD)
    thought = {"reasoning_content": "Look", "thinking": "Look"}
    messages = [
        {"role": "system", "content": "Be\nbrief"},
        {"role": "user", "content": "Rain?", "name": "Ann"},
        {"role": "assistant", "content": "", **thought, "tool_calls": [call({"city": "Oslo"})]},
        {"role": "tool", "content": "Yes", "tool_call_id": "c1"},
    ]
    assert template.render_conversation(CONVERSATION).text == json.dumps([messages, TOOLS])
