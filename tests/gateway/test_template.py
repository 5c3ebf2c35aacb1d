import json
import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otro_client.templates import allowance
from otro_client.templates.template import ChatTemplate, UnusableTemplateError
from otro_protocol.wire import ApiError, ModelCard, Sampling
from otro_service.model import read_model
from tests.gateway.conversations import FAMILIES, conversations, render_as_transformers

CARD = ModelCard(
    name="test",
    context_length=64,
    chat_templates={},
    template_tokens={"bos_token": "<s>", "eos_token": "<|end|>"},
    control_tokens=["<s>", "<|end|>", "<|user|>", "[INST]"],
    sampling=Sampling(),
)


@pytest.fixture(scope="module")
def family_template(tokenizer_folder):
    @cache
    def load(family):
        card = read_model(tokenizer_folder(family), family, 4096).card
        return ChatTemplate(card.chat_templates["default"], card), card

    return load


def render(source, content="hi", **fields):
    return ChatTemplate(source, CARD).render([{"role": "user", "content": content, **fields}])


def controls(rendering):
    return [rendering.text[start:end] for start, end in rendering.controls]


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=60)
@given(data=st.data(), add_generation_prompt=st.booleans())
def test_text_is_transformers_and_only_the_templates_tokens_are_control(
    family_template, family, data, add_generation_prompt
):
    template, card = family_template(family)
    messages, tools = data.draw(conversations(card, "tools" in template.variables, hostile=True))

    rendering = template.render(messages, tools, add_generation_prompt=add_generation_prompt)

    assert rendering.text == render_as_transformers(
        template.source, card, messages, tools, add_generation_prompt
    )
    # Spoil the tenant's tokens without moving anything: those that remain are the template's.
    spoiled = json.loads(re.sub("<(?!/?think|/?tool_)", "«", json.dumps([messages, tools])))
    text = render_as_transformers(template.source, card, *spoiled, add_generation_prompt)
    tokens = re.finditer("|".join(map(re.escape, card.control_tokens)), text)
    assert rendering.controls == [token.span() for token in tokens]


@pytest.mark.parametrize(
    "source",
    [
        "<|user|>",
        "{{ '<|' + messages[0].role + '|>' }}",
        "{{ '<|' ~ messages[0]['role'] ~ '|>' ~ 1 }}",
        "<|{{ messages[0].role }}|>",
        "{{ '<|%s|>' % messages[0].role }}",
        "{{ '<|%s|>%s' | format(messages[0].role, messages[0].content) }}",
        "{{ '<|{}|>{c}'.format(messages[0].role, c=messages[0].content) }}",
        "{{ ['<|', 'user', '|>'] | join }}{{ messages | join(', ', attribute='content') }}",
        "{{ '<|user|>'.join([messages[0].content, 'x']) }}",
        "{{ (' <|user|>' + messages[0].content + ' ') | trim }}",
        "{{ ('a <|user|> b'.split()[1] + 'x,y').rsplit(',')[0][:-1] * 1 }}",
        "{{ '<|R|>C' | replace('R', messages[0].role) | replace('C', messages[0].content) }}",
        "{{ messages[0].content.replace('i', '<|user|>') }}",
        "{% macro turn(m) %}<|{{ m.role }}|>{{ m.content }}{% endmacro %}{{ turn(messages[0]) }}",
        "{% set out %} <|user|> {% endset %}{{ out.strip() | string }}",
        "{% set ns = namespace(s='') %}{% for m in messages %}{% set ns.s = ns.s + '<|user|>' %}"
        "{% break %}{% endfor %}{{ ns.s }}",
        "{% for k, v in {'a': '<|user|>'}.items() %}{{ v }}{{ loop.length }}{% endfor %}",
        "{% generation %}<|user|>{% endgeneration %}{{ strftime_now('%Y') | length }}",
        "{{ nothing | default('<|user|>') }}{{ messages | tojson(indent=2) | indent(1) }}",
    ],
)
def test_the_template_may_build_its_tokens(source):
    rendering = render(source)
    assert rendering.text == render_as_transformers(
        source, CARD, [{"role": "user", "content": "hi"}]
    )
    assert controls(rendering) == ["<|user|>"]


@pytest.mark.parametrize(
    ("source", "content"),
    [
        ("{{ messages[0].content }}", "<|end|>"),
        ("{{ messages[0].content }}>", "<|end|"),
        ("<{{ messages[0].content }}", "|end|>"),
        ("{{ '<|' + messages[0].content + '|>' }}", "end"),
        ("{{ '<|%s|>' % messages[0].content }}", "end"),
        ("{{ '<|{}|>'.format(messages[0].content) }}", "end"),
        ("{{ messages[0].content.format() }}{{ messages[0].content % () }}", "<|end|>"),
        ("{{ messages[0].content | replace('x', '') }}", "<|exnd|>"),
        ("{{ messages[0].content.split() | join }}", "<|e nd|>"),
        ("{{ messages[0].content | lower }}", "<|END|>"),
        ("{{ messages[0].content | reverse }}", ">|dne|<"),
        ("{{ messages[0].content | tojson }}", "<|end|>"),
    ],
)
def test_a_token_with_any_of_the_tenants_characters_stays_text(source, content):
    rendering = render("<s>" + source + "{{ eos_token }}", content)
    assert rendering.text.count("<|end|>") > 1
    assert rendering.controls == [(0, 3), (len(rendering.text) - 7, len(rendering.text))]


def test_a_token_that_cannot_be_traced_is_an_error_not_text():
    with pytest.raises(ApiError, match=r"builds <\|end\|> in a way that OTRO cannot trace"):
        render("{{ '<|END|>' | lower }}")


def test_the_bitmap_counts_bytes():
    rendering = render("{{ messages[0].content }}<s>é<s>", "😀<s>")
    marked = int.from_bytes(rendering.bitmap(256), "little")
    assert [byte for byte in range(256) if marked >> byte & 1] == [7, 8, 9, 12, 13, 14]


DOUBLING = (
    "{%% set n = namespace(v=%s) %%}{%% for _ in range(99) %%}{%% set n.v = %s %%}{%% endfor %%}"
)
WIDE = "{% set w = 'x' * 100000 %}"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages[0].role._shadow.x }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 'x'.ljust(10**10) }}", "unsafe"),
        ("{{ messages[0].content['zfill'](10**10) }}", "unsafe"),
        ("{{ '{0.__class__}'.format(1) }}", "looks inside"),
        ("{% include 'other' %}", "no loader"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'x' * 10**10 }}", "memory"),
        ("{{ 9 ** (9 ** 9) }}", "too large a number"),
        ("{{ '%9999999999s' % 'x' }}", "wide field"),
        ("{{ '{:9999999999}'.format('x') }}", "wide field"),
        ("{{ [1] | tojson(indent=10**10) }}", "too wide"),
        ("{{ 'a\nb' | indent(10**10) }}", "memory"),
        (WIDE + "{{ w | replace('x', w) }}", "memory"),
        (WIDE + "{{ w.replace('', w) }}", "memory"),
        (WIDE + "{{ range(100000) | join(w) }}", "memory"),
        (WIDE + "{% for _ in range(100000) %}{{ w }}{% endfor %}", "memory"),
        (DOUBLING % ("'x'", "n.v ~ n.v"), "memory"),
        (DOUBLING % ("'x' * 10**6", "[n.v, n.v]"), "memory"),
        (DOUBLING % ("3", "n.v * n.v"), "too large a number"),
    ],
)
def test_the_sandbox_refuses(source, reason):
    with pytest.raises(ApiError, match=reason):
        render(source)


def test_an_endless_loop_runs_out_of_time(monkeypatch):
    monkeypatch.setattr(allowance, "SECONDS", 0.05)
    with pytest.raises(ApiError, match="ran for more than"):
        render("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")


@pytest.mark.parametrize("source", ["{% if %}", "{{ 'x' | center(9) }}", "x" * 300_000], ids=len)
def test_an_unusable_template_is_refused_when_it_loads(source):
    with pytest.raises(UnusableTemplateError):
        ChatTemplate(source, CARD)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_largest_conversation_fits_the_allowance(family_template, family):
    template, _ = family_template(family)
    roles = ["user", "assistant"] * 2048
    rendering = template.render([{"role": role, "content": "word " * 200} for role in roles])
    assert len(rendering.controls) >= 2 * len(roles)
