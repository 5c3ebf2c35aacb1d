"""Prompts at the full rate that the pool was tuned for, from an empty pool on. Modelled."""

import asyncio
import random
import statistics
from dataclasses import replace
from time import perf_counter

from benchmarks.inputs import FAMILIES, corpus
from benchmarks.ttft import MeasuredPace, pace_of_8b
from benchmarks.ttft_service import (
    Passages,
    Service,
    Unprotected,
    models,
    service,
)
from otro import PoolSettings, Tokenizer
from otro_service.engines.paced import Pace, PacedEngine
from otro_service.model import ServedModel
from otro_service.tuning import Budget, autotune
from otro_service.tuning.budget import MEGABYTE

# The tokens of a prompt and how many such there are: 230,000 tokens, 2,000 on average.
MIX = {256: 48, 1024: 40, 2048: 16, 8192: 10, 32768: 2}
START_SECONDS = 0.5


async def send(target: Service, load: list[tuple[int, str]], tokens_a_second: float) -> list[float]:
    """Keeps to the rate whatever the service does."""
    due = perf_counter()
    async with asyncio.TaskGroup() as group:
        requests = []
        for tokens, prompt in load:
            requests.append(group.create_task(target.first_token_seconds(prompt)))
            due += tokens / tokens_a_second
            await asyncio.sleep(due - perf_counter())
    return [request.result() for request in requests]


async def stalls_at_start(tokenizer: Tokenizer) -> int:
    await asyncio.sleep(START_SECONDS)
    return tokenizer.encode_stats().stalls + tokenizer.decode_stats().stalls


async def print_family(model: ServedModel, pace: Pace) -> None:
    passages = Passages(model, corpus("prompts"))
    load = [(n, prompt) for n, count in MIX.items() for prompt in passages.spread(n, count)]
    random.Random(0).shuffle(load)
    engine = PacedEngine(pace)
    with Tokenizer.from_pretrained(model.folder) as tokenizer:
        plan = (await autotune(tokenizer, engine, model, Budget())).plan
        rate, memory = plan.tokens_a_second, plan.memory_bytes / MEGABYTE
        print(f"{model.card.name}: {rate:,.0f} tokens a second, tuned to {memory:.0f} MB")
        async with service(model, Unprotected(model), engine, None) as unprotected:
            baseline = await send(unprotected, load, rate)

        pools: dict[str, PoolSettings] = {
            "tuned": plan.pool,
            "small": replace(plan.pool, encode_replicas=2),
        }
        for name, pool in pools.items():
            async with service(model, tokenizer, engine, plan.overlap) as protected:
                tokenizer.configure(pool)
                times, early = await asyncio.gather(
                    send(protected, load, rate), stalls_at_start(tokenizer)
                )
            stats = tokenizer.encode_stats()
            later = stats.stalls + tokenizer.decode_stats().stalls - early
            print(
                f"  {name}: {pool.encode_replicas:3} copies of {pool.encode_epoch:,}, "
                f"{pool.workers} threads; stalls {early} at the start and {later} after it, "
                f"in {stats.rebuilds} epochs; mean TTFT "
                f"{statistics.mean(times) / statistics.mean(baseline) - 1:+.1%}"
            )


def main() -> None:
    pace, origin = pace_of_8b()
    if isinstance(pace, MeasuredPace):
        # The measured engine takes one prompt a step. This one batches, and so keeps its best rate.
        pace = Pace(pace.step_seconds, 1 / pace.speed.tokens_a_second)
    print(f"Sustained load on an 8B model, modelled from {origin}.")
    print(f"Prompts by their tokens: {MIX}. The start is the first {START_SECONDS} s.")
    print("TTFT is over that with `tokenizers` in the same service, under the same load.")
    for model in models(*FAMILIES):
        asyncio.run(print_family(model, pace))


if __name__ == "__main__":
    main()
