"""Turns the parameters of a chat or a completion into padded requests."""

import hashlib
import json
import struct
from dataclasses import dataclass, replace
from typing import Any, Literal

from otro_client.apis.chats import to_conversation
from otro_client.apis.parameters import (
    MAX_ANSWERS,
    ChatParameters,
    CompletionParameters,
    Parameters,
    Tool,
    unsupported,
)
from otro_client.conversation import Conversation
from otro_client.replies import THINK, THINK_END, TOOL_CALL, ReplyFormat
from otro_client.templates.template import ChatTemplate, Rendering
from otro_protocol import wire
from otro_protocol.wire import ApiError, ModelCard


@dataclass(frozen=True)
class _Asked:
    """What a request asks for besides its prompt, whichever route it came by."""

    parameters: Parameters
    max_tokens: int | None
    top_logprobs: int | None
    schema: dict[str, Any] | None


class Prompts:
    def __init__(
        self, card: ModelCard, unsafe_structured_output: bool = False, overlap: bool = True
    ) -> None:
        self.card, self._overlap = card, overlap
        self._unsafe_structured_output = unsafe_structured_output
        self._templates = {
            name: ChatTemplate(source, card) for name, source in card.chat_templates.items()
        }

    def chat(self, chat: ChatParameters) -> tuple[wire.Request, ReplyFormat]:
        if chat.top_logprobs and not chat.logprobs:
            raise ApiError("'top_logprobs' needs 'logprobs' to be true.", param="top_logprobs")
        conversation = to_conversation(chat)
        template = self._template_for(conversation, has_tools=bool(chat.tools))
        forced = _forced_tools(chat)
        if forced:
            self._require_opt_in(chat, "tool_choice")
        schema = _calls_schema(forced, chat) if forced else self._response_schema(chat)
        options = _template_options(chat, template, constrained=schema is not None)
        rendering = template.render_conversation(replace(conversation, template_options=options))
        can_think = THINK_END in template.source and schema is None
        reply_format = ReplyFormat(
            can_think=can_think,
            starts_thinking=can_think and rendering.text.rstrip().endswith(THINK),
            tools=frozenset(tool.name for tool in conversation.tools),
            tagged_calls=not forced and self._tags_calls(template),
            parallel_calls=chat.parallel_tool_calls,
        )
        top_logprobs = chat.top_logprobs if chat.logprobs else None
        asked = _Asked(chat, chat.max_completion_tokens or chat.max_tokens, top_logprobs, schema)
        return self._request(rendering, asked), reply_format

    def completion(self, completion: CompletionParameters) -> list[wire.Request]:
        prompts = completion.prompt
        if len(prompts) * completion.n > MAX_ANSWERS:
            raise ApiError(f"A request can ask for {MAX_ANSWERS} answers at most.", param="prompt")
        if completion.echo and (completion.logprobs is not None or not isinstance(prompts[0], str)):
            raise unsupported("echo", "'echo' is not supported with logprobs or token ids.")
        schema = self._response_schema(completion)
        asked = _Asked(completion, completion.max_tokens, completion.logprobs, schema)
        return [self._request(prompt, asked) for prompt in prompts]

    def _template_for(self, conversation: Conversation, has_tools: bool) -> ChatTemplate:
        """`has_tools` also counts those that the request keeps out of the conversation."""
        uses_tools = has_tools or conversation.has_calls
        name = "tool_use" if uses_tools and "tool_use" in self._templates else "default"
        if not (template := self._templates.get(name)):
            message = f"{self.card.name} has no chat template. Use /v1/completions."
            raise unsupported("messages", message)
        if uses_tools and "tools" not in template.variables:
            message = f"The chat template of {self.card.name} has no place for tools."
            raise unsupported("tools" if has_tools else "messages", message)
        if has_tools and "<function=" in template.source:
            raise unsupported("tools", "Tool calls that are written as XML are not supported.")
        return template

    def _tags_calls(self, template: ChatTemplate) -> bool:
        """The decoder drops control tokens, so tags that are such never reach the gateway."""
        return TOOL_CALL in template.source and TOOL_CALL not in self.card.control_tokens

    def _response_schema(self, parameters: Parameters) -> dict[str, Any] | None:
        if parameters.response_format.type == "text":
            return None
        self._require_opt_in(parameters, "response_format")
        given = parameters.response_format.json_schema
        return given.schema_ if given else {"type": "object"}

    def _require_opt_in(self, parameters: Parameters, param: str) -> None:
        if not (self._unsafe_structured_output or parameters.unsafe_structured_output):
            raise ApiError(
                f"This '{param}' makes the engine follow a grammar, which branches on the schema "
                "and on every token of the answer, so the host could learn both. To accept that, "
                'add "unsafe_structured_output": true to the request (extra_body in the openai '
                "SDK), or start `otro proxy` or `otro serve` with --unsafe-structured-output.",
                code="opt_in_required",
                param=param,
            )

    def _request(self, prompt: Rendering | str | list[int], asked: _Asked) -> wire.Request:
        parameters = asked.parameters
        kind: Literal["chat", "text", "ids"]
        if isinstance(prompt, Rendering):
            kind, data = "chat", prompt.text.encode()
        elif isinstance(prompt, str):
            kind, data = "text", prompt.encode()
        else:
            kind, data = "ids", struct.pack(f"<{len(prompt)}I", *prompt)
        if len(data) > wire.MAX_PROMPT_BYTES:
            message = f"The prompt is larger than {wire.MAX_PROMPT_BYTES:,} bytes."
            raise ApiError(message, code="context_length_exceeded")
        padded = wire.pad(data)
        control = prompt.bitmap(len(padded)) if isinstance(prompt, Rendering) else b""

        stops = [stop.encode() for stop in parameters.stop]
        stop_size: Literal[32, 256] = 32 if all(len(stop) <= 32 for stop in stops) else 256
        biases = [wire.BIAS.pack(int(id_), bias) for id_, bias in parameters.logit_bias.items()]
        schema = b"" if asked.schema is None else wire.pad(json.dumps(asked.schema).encode())
        if len(schema) > wire.MAX_SCHEMA_BYTES:
            raise ApiError(f"The JSON schema is larger than {wire.MAX_SCHEMA_BYTES:,} bytes.")
        cache_key = parameters.prompt_cache_key
        sampling = parameters.model_dump(include={*wire.Sampling.model_fields}, exclude_unset=True)

        envelope = wire.Envelope(
            prompt_kind=kind,
            prompt_size=len(padded),
            prompt_ids=len(data) // 4 if kind == "ids" else 0,
            stops=len(stops),
            stop_size=stop_size,
            biases=len(biases),
            unsafe_schema_size=len(schema),
            n=parameters.n,
            max_tokens=asked.max_tokens,
            top_logprobs=asked.top_logprobs,
            cache_key=hashlib.sha256(cache_key.encode()).hexdigest() if cache_key else None,
            overlap=self._overlap,
            sampling=self.card.sampling.model_copy(update=sampling),
        )
        padded_stops = tuple(stop.ljust(stop_size, wire.PADDING) for stop in stops)
        return wire.Request(envelope, padded, control, b"".join(biases), schema, padded_stops)


def _template_options(
    chat: ChatParameters, template: ChatTemplate, constrained: bool
) -> dict[str, Any]:
    for name in chat.chat_template_kwargs.keys() - template.options:
        message = f"The model's chat template has no option '{name[:64]}'."
        raise unsupported("chat_template_kwargs", message)
    options: dict[str, Any] = {}
    if chat.reasoning_effort == "none" and "enable_thinking" in template.options:
        options["enable_thinking"] = False
    elif chat.reasoning_effort is not None:
        if "reasoning_effort" not in template.options:
            message = "The model's chat template cannot ask for this 'reasoning_effort'."
            raise unsupported("reasoning_effort", message)
        options["reasoning_effort"] = chat.reasoning_effort
    if constrained:  # A grammar holds from the first token, and leaves no room to think.
        if chat.chat_template_kwargs.get("enable_thinking"):
            raise unsupported("chat_template_kwargs", "Structured output rules out thinking.")
        options["enable_thinking"] = False
    return options | chat.chat_template_kwargs


def _forced_tools(chat: ChatParameters) -> list[Tool]:
    """The tools of which the model must call one, if it must."""
    if chat.tool_choice == "none" or (chat.tool_choice == "auto" and not chat.tools):
        return []
    if chat.response_format.type != "text":
        message = "With tools, 'response_format' needs 'tool_choice' to be 'none'."
        raise unsupported("response_format", message)
    if chat.tool_choice == "auto":
        if any(tool.function.strict for tool in chat.tools):
            message = "Strict tools need 'tool_choice' to be 'required' or a named function."
            raise unsupported("tools", message)
        return []
    name = chat.tool_choice.function.name if isinstance(chat.tool_choice, Tool) else None
    if not (forced := [tool for tool in chat.tools if name in (None, tool.function.name)]):
        raise ApiError("'tool_choice' asks for a tool that is not in 'tools'.", param="tool_choice")
    return forced


def _calls_schema(tools: list[Tool], chat: ChatParameters) -> dict[str, Any]:
    definitions, calls = {}, []
    for number, tool in enumerate(tools):
        no_arguments = {"type": "object", "properties": {}, "additionalProperties": False}
        name = f"tool{number}"
        definitions[name] = _rebased(tool.function.parameters or no_arguments, name)
        properties = {
            "name": {"type": "string", "enum": [tool.function.name]},
            "arguments": {"$ref": f"#/$defs/{name}"},
        }
        calls.append({**no_arguments, "properties": properties, "required": [*properties]})
    schema: dict[str, Any] = {"anyOf": calls}
    if chat.tool_choice == "required" and chat.parallel_tool_calls:
        schema = {"type": "array", "minItems": 1, "items": schema}
    return {**schema, "$defs": definitions}


def _rebased(schema: Any, name: str) -> Any:
    """The schema with its local references pointing into `#/$defs/name`."""
    if isinstance(schema, list):
        return [_rebased(item, name) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _rebased(value, name) for key, value in schema.items()}
    if isinstance(reference := moved.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = f"#/$defs/{name}{reference[1:]}"
    return moved
