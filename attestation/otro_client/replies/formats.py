"""How each family of models writes reasoning and calls. docs/replies.md explains the fields."""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Literal, TypeVar

# In a spelling, these stand for the tool's name, a parameter's, a call's id, and a few words.
NAME, KEY, ID, WORDS = "\x01", "\x02", "\x03", "\x04"

T = TypeVar("T")


@dataclass(frozen=True)
class Tags:
    """Arguments as raw text between tags."""

    opening: str
    closing: str
    # The opening for what is no string, where the model says which it is.
    typed_opening: str = ""
    # Whether the next opening ends a value whose closing was left out.
    may_run_on: bool = False


@dataclass(frozen=True)
class CallFormat:
    """Calls are written as `section[0]`, then `head + arguments + tail` for each with `separator`
    in between, then `section[1]`. Line breaks in these are optional."""

    name: str
    # A template of this family holds all of these, or its tokenizer has them as control tokens.
    signs: tuple[str, ...]
    # All are read. A grammar asks for the first, or with a `wrapper` for any.
    heads: tuple[str, ...]
    tail: str = ""
    arguments: Literal["json", "python", "delimited"] | Tags = "json"
    # What stands on both sides of a string, if the arguments are `delimited`.
    delimiter: str = ""
    section: tuple[str, str] = ("", "")
    # None if a reply has one call at most.
    separator: str | None = ""
    # With it, calls are read as whole JSON objects or Python calls between these two, in any order
    # of keys. Without an opening, they are all that the reply says.
    wrapper: tuple[str, str] | None = None
    ids: Literal["random", "nine", "numbered"] = "random"

    @property
    def triggers(self) -> tuple[str, ...]:
        """The texts at which a call may begin."""
        if self.wrapper:
            return self.wrapper[:1] if self.wrapper[0] else ()
        return tuple(dict.fromkeys(re.split(f"[\n{NAME}]", head)[0] for head in self.heads))


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    # What a message begins with. The prompt has the first one.
    header: str = ""
    # What the answer stands between.
    answer: tuple[str, str] = ("", "")
    # Other markers, which belong to neither reasoning nor content.
    ignored: tuple[str, ...] = ()


def respelled(value: T, spell: Callable[[str], str]) -> T:
    """With `spell` applied to each text in a format."""
    result: Any = value
    if is_dataclass(value) and not isinstance(value, type):
        changes = {f.name: respelled(getattr(value, f.name), spell) for f in fields(value)}
        result = replace(value, **changes)
    elif isinstance(value, tuple):
        result = tuple(respelled(item, spell) for item in value)
    elif isinstance(value, str):
        result = spell(value)
    return result  # type: ignore[no-any-return]


_OBJECT = f'{{"name": "{NAME}", "arguments": '


def _listed(name: str, signs: tuple[str, ...], opening: str, closing: str = "") -> CallFormat:
    return CallFormat(
        name,
        signs,
        heads=(_OBJECT,),
        tail="}",
        section=(opening + "[", "]" + closing),
        separator=", ",
        wrapper=(opening, closing),
    )


def _python(name: str, signs: tuple[str, ...], opening: str, closing: str) -> CallFormat:
    listed = _listed(name, signs, opening, closing)
    return replace(listed, heads=(NAME + "(",), tail=")", arguments="python")


def _xml(name: str, tag: str, around_value: str) -> CallFormat:
    closing = f"{around_value}</parameter>\n"
    return CallFormat(
        name,
        (f"<{tag}>", "<function="),
        heads=(f"<{tag}>\n<function={NAME}>\n", f"<function={NAME}>"),
        arguments=Tags(f"<parameter={KEY}>{around_value}", closing, may_run_on=True),
        tail=f"</function>\n</{tag}>",
        separator="\n",
    )


def _dsml(name: str, section: str) -> CallFormat:
    opening = f'<｜DSML｜parameter name="{KEY}" string="%s">'
    return CallFormat(
        name,
        ("｜DSML｜", section),
        heads=(f'<｜DSML｜invoke name="{NAME}">\n',),
        arguments=Tags(opening % "true", "</｜DSML｜parameter>\n", opening % "false"),
        tail="</｜DSML｜invoke>\n",
        section=(f"<｜DSML｜{section}>\n", f"</｜DSML｜{section}>"),
    )


_MISTRAL = CallFormat(
    "Mistral",
    ("[TOOL_CALLS]", "[ARGS]"),
    heads=(
        f"[TOOL_CALLS]{NAME}[ARGS]",
        f"[TOOL_CALLS]{NAME}[CALL_ID]{ID}[ARGS]",
        f"[TOOL_CALLS]{NAME}",
    ),
    ids="nine",
)
_DEEPSEEK = CallFormat(
    "DeepSeek V3.1",
    ("<｜tool▁call▁begin｜>",),
    heads=(f"<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>",),
    tail="<｜tool▁call▁end｜>",
    section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    separator="\n",
)
_LFM = _python("LFM", ("<|tool_call_start|>",), "<|tool_call_start|>", "<|tool_call_end|>")

BARE_JSON = CallFormat(
    "bare JSON",
    (),
    heads=(f'{{"name": "{NAME}", "parameters": ', _OBJECT),
    tail="}",
    separator="; ",
    wrapper=("", ""),
)

# Where the signs of several fit, the first that can read the template's own call is taken.
CALL_FORMATS = (
    _xml("Qwen3-Coder", "tool_call", "\n"),
    _xml("Seed", "seed:tool_call", ""),
    CallFormat(
        "GLM",
        ("<tool_call>", "<arg_key>"),
        heads=(f"<tool_call>{NAME}\n",),
        arguments=Tags(f"<arg_key>{KEY}</arg_key>\n<arg_value>", "</arg_value>\n"),
        tail="</tool_call>",
        separator="\n",
    ),
    CallFormat(
        "Hermes",
        ("<tool_call>",),
        heads=("<tool_call>\n" + _OBJECT,),
        tail="}\n</tool_call>",
        separator="\n",
        wrapper=("<tool_call>", "</tool_call>"),
    ),
    CallFormat(
        "Harmony",
        ("<|channel|>", "<|message|>"),
        heads=(
            f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>",
            f"<|channel|>commentary to=functions.{NAME}{WORDS}<|message|>",
            f"<|channel|>analysis to=functions.{NAME}{WORDS}<|message|>",
            f"<|start|>assistant to=functions.{NAME}{WORDS}<|message|>",
        ),
        separator=None,
    ),
    replace(
        _MISTRAL,
        name="Mistral Small 3.2",
        signs=("[TOOL_CALLS]", "[CALL_ID]"),
        heads=(_MISTRAL.heads[1], *_MISTRAL.heads),
    ),
    _MISTRAL,
    replace(_listed("Mistral Nemo", ("[TOOL_CALLS]",), "[TOOL_CALLS]"), ids="nine"),
    CallFormat(
        "Gemma 4",
        ("<|tool_call>",),
        heads=(f"<|tool_call>call:{NAME}",),
        arguments="delimited",
        delimiter='<|"|>',
        tail="<tool_call|>",
    ),
    CallFormat(
        "Kimi",
        ("<|tool_call_begin|>", "<|tool_call_argument_begin|>"),
        heads=(
            f"<|tool_call_begin|>\nfunctions.{NAME}:{ID}<|tool_call_argument_begin|>",
            f"<|tool_call_begin|>{NAME}{WORDS}<|tool_call_argument_begin|>",
        ),
        tail="<|tool_call_end|>",
        section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        ids="numbered",
    ),
    _dsml("DeepSeek V3.2", "function_calls"),
    _dsml("DeepSeek V4", "tool_calls"),
    replace(
        _DEEPSEEK,
        name="DeepSeek V3",
        signs=(*_DEEPSEEK.signs, "```json"),
        heads=(f"<｜tool▁call▁begin｜>\nfunction<｜tool▁sep｜>{NAME}\n```json\n",),
        tail="\n```\n<｜tool▁call▁end｜>",
    ),
    _DEEPSEEK,
    replace(
        _listed("Command", ("<|START_ACTION|>",), "<|START_ACTION|>", "<|END_ACTION|>"),
        heads=(f'{{"tool_call_id": "{ID}", "tool_name": "{NAME}", "parameters": ',),
    ),
    replace(
        _listed("Apertus", ("<|tools_prefix|>",), "<|tools_prefix|>", "<|tools_suffix|>"),
        heads=(f'{{"{NAME}": ',),
    ),
    _listed("Apriel", ("<tool_calls>",), "<tool_calls>", "</tool_calls>"),
    _listed("Granite 3", ("<|tool_call|>",), "<|tool_call|>"),
    CallFormat(
        "GigaChat 3.1",
        ("<|function_call|>",),
        heads=("<|function_call|>" + _OBJECT,),
        tail="}",
        separator=None,
        wrapper=("<|function_call|>", ""),
    ),
    CallFormat("Functionary 3.1", ("<function=",), (f"<function={NAME}>",), "</function>"),
    _LFM,
    # Its earlier templates spell no call, and its markers need not be control tokens.
    replace(_LFM, signs=("List of tools: ",)),
    replace(
        _python("OLMo 3", ("<function_calls>",), "<function_calls>", "</function_calls>"),
        section=("<function_calls>", "</function_calls>"),
        separator="\n",
    ),
    _python("Llama 4", ("<|header_start|>",), "", ""),
)

# A template of the family holds `closing`, and `opening` too unless that is `<think>`.
REASONING_FORMATS = (
    ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        header="<|start|>assistant",
        answer=("<|channel|>final<|message|>", ""),
        ignored=(
            "<|channel|>commentary<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>final <|constrain|>JSON<|message|>",
            "<|end|>",
        ),
    ),
    ReasoningFormat("<|channel>thought", "<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),
    ReasoningFormat(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        ignored=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    ReasoningFormat(
        "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", ignored=("[END FINAL RESPONSE]",)
    ),
    ReasoningFormat("<think>", "</think>"),
)
