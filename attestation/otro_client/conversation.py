"""A conversation in no API's terms. Each API translates into it, and chat templates consume it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, repr=False)
class Tool:
    name: str
    description: str | None = None
    # A JSON schema of its arguments.
    parameters: Mapping[str, Any] | None = None
    strict: bool | None = None


@dataclass(frozen=True, repr=False)
class Call:
    id: str
    name: str
    # Parsed JSON.
    arguments: Any


@dataclass(frozen=True, repr=False)
class Turn:
    role: Role
    text: str = ""
    speaker: str | None = None
    # Of the assistant.
    reasoning: str | None = None
    calls: tuple[Call, ...] = ()
    # Of a tool: the id of the call that it answers.
    answers: str | None = None


@dataclass(frozen=True, repr=False)
class Conversation:
    turns: tuple[Turn, ...]
    # Those that the model is told of.
    tools: tuple[Tool, ...] = ()
    # Variables that the model's own template reads, such as `enable_thinking`.
    template_options: Mapping[str, Any] = field(default_factory=dict)
    # A hint of how long to reason: "none", "low", "high" and so on.
    effort: str | None = None
    # The last turn is the assistant's, and the model goes on with it.
    continues: bool = False
    # The tools that the model may call now, if not all of them.
    callable: frozenset[str] | None = None
    must_call: bool = False
    parallel_calls: bool = True
    # A JSON schema of the answer, unless that is a call.
    answer_schema: Mapping[str, Any] | None = None

    @property
    def has_calls(self) -> bool:
        return any(turn.role == "tool" or turn.calls for turn in self.turns)

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        return tuple(t for t in self.tools if self.callable is None or t.name in self.callable)
