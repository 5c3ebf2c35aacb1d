"""What protection adds to the time to the first token. Modelled: the engine is a paced one."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path

from benchmarks.inputs import FAMILIES, corpus
from benchmarks.ttft_service import (
    Passages,
    Unprotected,
    compare,
    models,
    service,
)
from otro import Tokenizer
from otro_service.engines.paced import Pace, PacedEngine
from otro_service.model import ServedModel
from otro_service.tuning import Budget, autotune
from otro_service.tuning.budget import MEGABYTE
from otro_service.tuning.measure import EngineSpeed

CURVES = Path(__file__).with_name("gpu_prefill.json")

# The kind of text, its tokens, and how many prompts.
CASES = [
    *(("prompts", tokens, 21) for tokens in (128, 512, 2048)),
    ("prompts", 4096, 9),
    ("prompts", 8192, 5),
    ("prompts", 32768, 3),
    *((kind, 4096, 5) for kind in ("code", "JSON", "non-Latin")),
]


@dataclass(frozen=True, kw_only=True)
class MeasuredPace(Pace):
    """Gives a whole prompt its measured time, and charges for every further step."""

    speed: EngineSpeed

    def seconds(self, spans: list[range]) -> float:
        work = sum(self._work(span.stop) - self._work(span.start) for span in spans)
        return max(self.step_seconds, self.speed.extra_step_seconds + work)

    def _work(self, tokens: int) -> float:
        steps = -(-tokens // self.prompt_tokens_a_step)
        return steps and self.speed.prefill_seconds(tokens) - steps * self.speed.extra_step_seconds


def pace_of_8b() -> tuple[Pace, str]:
    """With a phrase on where it comes from."""
    if not CURVES.exists():
        return Pace(), "an assumed 8 ms a step plus 30 µs a token"
    stored = json.loads(CURVES.read_text())
    curve = stored["8B"]
    speed = EngineSpeed(
        tuple((int(tokens), seconds) for tokens, seconds in curve["prefill_seconds"].items()),
        max(0, curve["extra_step_seconds"]),
        curve["decode_step_seconds"],
    )
    return MeasuredPace(
        speed.decode_step_seconds, speed=speed
    ), f"a curve measured on {stored['setup']}"


async def print_family(model: ServedModel, pace: Pace) -> None:
    engine = PacedEngine(pace)
    passages = {kind: Passages(model, corpus(kind)) for kind in {case[0] for case in CASES}}
    with Tokenizer.from_pretrained(model.folder) as tokenizer:
        plan = (await autotune(tokenizer, engine, model, Budget())).plan
        print(f"{model.card.name}: {plan.memory_bytes / MEGABYTE:.0f} MB, {plan.overlap}")
        async with (
            service(model, tokenizer, engine, plan.overlap) as protected,
            service(model, Unprotected(model), engine, None) as unprotected,
        ):
            for kind, tokens, count in CASES:
                prompts = passages[kind].spread(tokens, count)
                result = await compare(protected, unprotected, tokenizer, prompts)
                print(f"  {kind:10}{tokens:7,} tokens {result}")


def main() -> None:
    pace, origin = pace_of_8b()
    print(f"Time to the first token of an 8B model, modelled from {origin}.")
    print(
        "The gateway, the guest and the tuned tokenizer are real; the engine only keeps the pace."
    )
    print("Rows: the time with `tokenizers` in the same service, what protection adds, and its")
    print("share of waiting for the tokenizer. Medians over pairs of requests, with a warm pool.")
    print(
        "Our limits: +8% up to 2,048 tokens; from 4,096, +2% and 10% of waiting; 150 MB for llama3."
    )
    for model in models(*FAMILIES):
        asyncio.run(print_family(model, pace))


if __name__ == "__main__":
    main()
