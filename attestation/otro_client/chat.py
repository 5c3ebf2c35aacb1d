"""A conversation in the terminal."""

import json
import sys
from collections.abc import Iterator
from typing import Any

import httpx
import typer

from otro_protocol.wire import ApiError

Messages = list[dict[str, str]]


def show_answer(client: httpx.Client, messages: Messages, **parameters: Any) -> str:
    """Prints the answer as it comes, and returns it. Reasoning goes to standard error."""
    body = {"messages": messages, "stream": True, **parameters}
    parts = []
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.iter_lines():
            if (data := line.removeprefix("data: ")) in ("", "[DONE]"):
                continue
            if error := (chunk := json.loads(data)).get("error"):
                raise ApiError(error["message"], status=response.status_code, code=error["code"])
            delta = chunk["choices"][0]["delta"]
            if reasoning := delta.get("reasoning_content"):
                typer.secho(_printable(reasoning), nl=False, dim=True, err=True)
            parts.append(delta.get("content", ""))
            typer.echo(_printable(parts[-1]), nl=False)
    typer.echo()
    return "".join(parts)


def questions(message: str | None) -> Iterator[str]:
    """The one that was given or piped in, or else each line that the user types."""
    if message is not None or not sys.stdin.isatty():
        yield sys.stdin.read() if message is None else message
        return
    typer.echo("Ctrl-D ends the conversation.", err=True)
    while True:
        try:
            line = input("> ")
        except EOFError:
            typer.echo()
            return
        if line.strip():
            yield line


def _printable(text: str) -> str:
    """A model's answer must not drive the terminal."""
    return "".join(c for c in text if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))
