"""The automaton of a whole reply: any reasoning, and then JSON, calls, or prose and calls."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from otro_client.conversation import Tool
from otro_client.grammars.calls import call, spelled
from otro_client.grammars.effort import bounded
from otro_client.grammars.errors import (
    BeyondAutomataError,
    SchemaError,
    TooLargeError,
    too_many_states,
)
from otro_client.grammars.languages import (
    ANY_BYTES,
    EMPTY,
    NOTHING,
    Language,
    Literal,
    Machine,
    choice,
    optional,
    repeat,
    sequence,
)
from otro_client.grammars.machines import MAX_STATES, determinised, table, without
from otro_client.grammars.notation import JSON, lacking
from otro_client.grammars.terminals import terminal
from otro_client.grammars.values import Values
from otro_client.replies.parser import ReplyFormat
from otro_protocol.wire import ApiError

# Where a schema allows any depth, it gets the deepest of these that adds few enough states.
DEPTHS = range(2, 7)
_STATES_FOR_DEPTH = 3500
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_GAP = terminal(r"[ \n]{0,3}")


class GrammarError(ApiError):
    """`is_valid` says that the schema is beyond an automaton, but not wrong."""

    def __init__(self, error: SchemaError, owner: str, param: str) -> None:
        part = f"The part {error.path[:300]} of the" if error.path.strip("#") else "The"
        self.is_valid = isinstance(error, BeyondAutomataError)
        code = "schema_too_large" if isinstance(error, TooLargeError) else "unsupported_schema"
        message = f"{part} schema of {owner} {error.problem}."
        super().__init__(message, code=code if self.is_valid else "invalid_schema", param=param)


@dataclass(frozen=True, repr=False)
class Grammar:
    """Two that ask for the same are equal, so that their table is compiled once."""

    key: tuple[object, ...]
    reply: ReplyFormat = field(compare=False)
    schema: Mapping[str, Any] | None = field(compare=False)
    must_call: bool = field(compare=False)


def grammar_table(reply: ReplyFormat, schema: Mapping[str, Any] | None, must_call: bool) -> bytes:
    """Raises GrammarError."""
    schemas = json.dumps([schema, [(t.name, t.parameters, t.strict) for t in reply.tools]])
    key = replace(reply, tools=(), earlier_calls=0), schemas, must_call
    with bounded():
        return _compiled(Grammar(key, reply, schema, must_call))


@lru_cache(maxsize=64)
def _compiled(grammar: Grammar) -> bytes:
    drafts = [_Draft(grammar, DEPTHS[0])]
    for depth in DEPTHS[1:]:
        if not drafts[-1].was_cut:
            break
        try:
            with bounded():
                deeper = _Draft(grammar, depth)
        except GrammarError:
            break
        if deeper.language.size > drafts[0].language.size + _STATES_FOR_DEPTH:
            break
        drafts.append(deeper)
    for draft in dict.fromkeys([drafts[-1], drafts[0]]):
        try:
            machine = determinised(draft.language)
            assert isinstance(machine, Machine)
            return table(machine)
        except TooLargeError as error:
            refusal = draft.blame(error)
    raise refusal


class _Draft:
    def __init__(self, grammar: Grammar, depth: int) -> None:
        self._reply, self._depth = grammar.reply, depth
        # For each schema: its size, whose it is, the parameter that it came in, and its compiler.
        self._schemas: list[tuple[int, str, str, Values]] = []
        reasoning = self._reply.reasoning
        before, after = map(self._spelled, reasoning.answer if reasoning else ("", ""))
        # These first, so that work which runs out does so in a schema, and can be blamed on it.
        thought, prose = self._reasoning(), sequence(before, self._prose(), after)
        body = calls = self._calls(grammar.must_call)
        if grammar.schema is not None and not grammar.must_call:
            value = self._compile(
                dict(grammar.schema),
                "the answer",
                "response_format",
                lambda v: v.spell(v.root(), JSON),
            )
            body = choice(calls, sequence(before, value, after))
        elif not grammar.must_call:
            # Where an answer has a marker of its own, it is the last thing in a reply.
            may_follow = self._triggers and not (reasoning and reasoning.answer[0])
            body = (
                sequence(optional(prose), optional(calls)) if may_follow else choice(prose, calls)
            )
        self.language = sequence(thought, body)

    @property
    def was_cut(self) -> bool:
        return any(values.document.was_cut for *_, values in self._schemas)

    def blame(self, error: SchemaError) -> GrammarError:
        """Names the largest schema, and the innermost part that makes up half of it."""
        size, owner, param, values = max(self._schemas, key=lambda schema: schema[0])
        parts = [path for path, states in values.sizes.items() if 2 * states >= size]
        if 2 * size < sum(each for each, *_ in self._schemas):
            owner += f", the largest of {len(self._schemas)},"
            error = TooLargeError("with the others " + error.problem)
        error.path = next(filter(None, parts), "")
        return GrammarError(error, owner, param)

    @property
    def _triggers(self) -> list[tuple[int, ...]]:
        calls = self._reply.calls
        return [*map(self._reply.controls.symbols, calls.triggers)] if calls else []

    def _reasoning(self) -> Language:
        reply = self._reply
        if not (reasoning := reply.reasoning) or reply.has_thought:
            return _GAP if reasoning else EMPTY
        closing = reply.controls.symbols(reasoning.closing)
        header = self._spelled(reasoning.header)
        rest = sequence(lacking(ANY_BYTES, [closing]), Literal(closing), header)
        gap = EMPTY if reasoning.header else _GAP
        if reply.starts_thinking:
            return sequence(rest, gap)
        return sequence(optional(sequence(gap, self._spelled(reasoning.opening), rest)), gap)

    def _prose(self) -> Language:
        if self._triggers:
            prose = lacking(ANY_BYTES, self._triggers)
        else:
            prose = without(ANY_BYTES, sequence(terminal(r"[\s\x1c-\x1f]*[\[{]"), ANY_BYTES))
        if reasoning := self._reply.reasoning:
            opening = Literal(self._reply.controls.symbols(reasoning.opening))
            prose = without(prose, sequence(terminal(r"[\s\x1c-\x1f]*"), opening, ANY_BYTES))
        return prose

    def _calls(self, must_call: bool) -> Language:
        reply = self._reply
        if not (calls := reply.calls):
            return NOTHING
        # Only a strict or a forced call is promised to fit its schema.
        exact = [tool for tool in reply.tools if must_call or tool.strict]
        options = [self._call([t], t.parameters or _NO_ARGUMENTS) for t in exact]
        if others := [tool for tool in reply.tools if not (must_call or tool.strict)]:
            options.append(self._call(others, {"type": "object"}))
        many = reply.parallel_calls and calls.separator is not None
        separator = self._spelled(calls.separator or "")
        listed = repeat(choice(*options), 1, None if many else 1, separator)
        return sequence(self._spelled(calls.section[0]), listed, self._spelled(calls.section[1]))

    def _call(self, tools: list[Tool], schema: Mapping[str, Any]) -> Language:
        names, calls = [tool.name for tool in tools], self._reply.calls
        assert calls
        owner = f"the tool '{names[0][:64]}'"
        return self._compile(
            dict(schema), owner, "tools", lambda v: call(names, v, calls, self._reply.controls)
        )

    def _compile(
        self, schema: Any, owner: str, param: str, spell: Callable[[Values], Language]
    ) -> Language:
        values = Values(schema, self._depth)
        try:
            if (language := spell(values)) is NOTHING:
                raise BeyondAutomataError("allows no value that a grammar can spell")
        except SchemaError as error:
            raise GrammarError(error, owner, param) from None
        self._schemas.append((language.size, owner, param, values))
        if sum(size for size, *_ in self._schemas) > 4 * MAX_STATES:
            raise self.blame(too_many_states())
        return language

    def _spelled(self, text: str) -> Language:
        return spelled(text, self._reply.controls)
