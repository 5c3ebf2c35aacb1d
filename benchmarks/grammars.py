"""How long the client takes to compile usual schemas, and how large their tables are."""

from datetime import date
from time import process_time
from typing import Any, Literal

from pydantic import BaseModel, Field

from otro_client.conversation import Conversation, Tool, Turn
from otro_client.requests.composer import Composer
from otro_client.requests.generation import Generation
from otro_protocol.features import Feature
from otro_protocol.wire import ModelCard, Sampling


class Weather(BaseModel):
    city: str
    unit: Literal["celsius", "fahrenheit"]
    days: int = Field(ge=1, le=14)


class Party(BaseModel):
    name: str
    street: str
    postcode: str = Field(pattern=r"^\d{4,5}$")
    vat_number: str | None


class Line(BaseModel):
    description: str
    quantity: int = Field(ge=1)
    price: float = Field(ge=0)


class Invoice(BaseModel):
    number: str
    issued: date
    seller: Party
    buyer: Party
    lines: list[Line]
    currency: Literal["EUR", "USD", "NOK"]
    paid: bool


class Outline(BaseModel):
    title: str
    sections: list["Outline"]


def strict_tools(count: int) -> dict[str, Any]:
    schemas = [kind.model_json_schema() for kind in (Weather, Party, Line)]
    return {"tools": tuple(Tool(f"tool_{n}", None, schemas[n % 3], True) for n in range(count))}


CASES: dict[str, dict[str, Any]] = {
    "One strict tool": strict_tools(1),
    "20 strict tools": strict_tools(20),
    "An invoice": {"answer_schema": Invoice.model_json_schema()},
    "A recursive outline": {"answer_schema": Outline.model_json_schema()},
    "A string of at most 200 characters": {"answer_schema": {"type": "string", "maxLength": 200}},
    "Any JSON object": {"answer_schema": {"type": "object"}},
}
# It reasons and calls as Qwen3 does.
CARD = ModelCard(
    name="benchmark",
    context_length=4096,
    chat_templates={"default": "{{ tools }}{# <tool_call> </think> #}"},
    template_tokens={},
    control_tokens=[],
    sampling=Sampling(),
    features=tuple(Feature),
)


def main() -> None:
    composer = Composer(CARD)
    for name, asked in CASES.items():
        conversation, times = Conversation((Turn("user", "Hi"),), **asked), []
        for _ in range(2):
            start = process_time()
            table = composer.chat(conversation, Generation()).request.grammar
            times.append(1e3 * (process_time() - start))
        print(f"{name}: {len(table) >> 10} KiB, {times[0]:.0f} ms, then {times[1]:.1f} ms")


if __name__ == "__main__":
    main()
