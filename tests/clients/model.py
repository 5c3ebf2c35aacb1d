"""What the scripted engine says, so that each client's questions get a fitting answer."""

import json
import re

from tests.apis.conftest import call

HELLO = "Hello there, friend."
OSLO = {"city": "Oslo", "population": 700000}


def responding(*wanted_call, **arguments):
    """A tool's result is repeated, which shows that it has reached the model."""

    def respond(prompt):
        may_think = not prompt.endswith("</think>\n\n")
        thought = "<think>\nLet me see.\n</think>\n\n" * may_think
        if results := re.findall(r"<tool_response>\n(.*?)\n</tool_response>", prompt, re.S):
            return f"{thought}Seen: {results[-1]}"
        if "Weather in Oslo?" in prompt:
            return thought + call(*wanted_call, **arguments)
        if "Name a city" not in prompt:
            return thought + HELLO
        typed = re.search(r'"name": "(\w+)"[^\n]*"population"[^\n]*\n</tools>', prompt)
        return thought + (call(typed[1], **OSLO) if typed else json.dumps(OSLO))

    return respond
