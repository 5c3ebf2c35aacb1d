"""vLLM's parsers are the oracle for the replies in families.py."""

import json

import pytest

from tests.replies.families import FAMILIES
from tests.replies.replying import LIST, MARKER, NOTE

pytestmark = pytest.mark.full


@pytest.mark.parametrize("name", FAMILIES)
def test_vllm_reads_the_same(tokenizer_folder, name):
    from transformers import AutoTokenizer
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
    from vllm.parser.parser_manager import ParserManager

    family = FAMILIES[name]
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder("smollm2"))
    tokenizer.add_tokens(MARKER.findall(family.reply))
    functions = [{"name": tool.name, "parameters": tool.parameters} for tool in (NOTE, LIST)]
    request = ChatCompletionRequest(
        messages=[{"role": "user", "content": "Hi"}],
        tools=[{"type": "function", "function": function} for function in functions],
    )
    calls, reasoning = family.in_vllm
    kind = ParserManager.get_parser(
        calls, reasoning, enable_auto_tools=True, is_harmony=name == "Harmony"
    )
    parser = kind(tokenizer, request.tools, chat_template_kwargs={"enable_thinking": True})
    ids = tokenizer.encode(family.reply, add_special_tokens=False)
    if name == "Harmony":
        ids = get_encoding().encode(family.reply + "<|call|>", allowed_special="all")

    thought, content, made = parser.parse(family.reply, request, True, ids)

    read = [(call.name, json.loads(call.arguments)) for call in made or []]
    assert ((thought or "").strip(), (content or "").strip(), read) == family.expected
