"""What grammars, hidden biases and hidden lengths cost the guest, beside the same work without."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from time import process_time
from typing import Any

import torch

from benchmarks.encoding import seconds
from benchmarks.inputs import FAMILIES, HUB, passages, tokenizer_folders
from otro import SecretText, Tokenizer
from otro_protocol import automaton, wire
from otro_service.engines.embedded import EmbeddedEngine
from otro_service.inference.pipeline import Pipeline
from otro_service.model import find_model, read_model

ANSWER_TOKENS, ROUNDS = 16, 5


def ratio(tokenizer: Tokenizer, pairs: list[tuple[Callable[[], object], ...]]) -> float:
    """The median of the second call's time over the first's."""
    ratios = []
    for plain, hidden in pairs:
        tokenizer.wait_ready()
        before = seconds(plain)
        tokenizer.wait_ready()
        ratios.append(seconds(hidden) / before)
    return median(ratios)


def in_the_tokenizer(folder: Path) -> str:
    texts = [SecretText.seal(text) for text in passages("code", 4096, 30)]
    edges = list(wire.Buckets().edges(32768))
    with Tokenizer.from_pretrained(folder) as ours:
        encodings: list[tuple[Callable[[], object], ...]] = [
            (partial(ours.encode_secret, text), partial(ours.encode_padded, text, edges))
            for text in texts
        ]
        ids, stop = ours.encode_secret(texts[0]), [SecretText(b"\0".ljust(32, wire.PADDING))]
        plain = ours.decode_stream(stop=stop)
        padded = ours.decode_stream(stop=stop, mark_special_tokens=True).padded([0])
        steps: list[tuple[Callable[[], object], ...]] = [
            (partial(plain.step, ids[at : at + 1]), partial(padded.step, ids[at : at + 1]))
            for at in range(500)
        ]
        return (
            f"encoding 4 KB to an edge {ratio(ours, encodings):.2f}x, "
            f"a padded and marked frame {ratio(ours, steps):.2f}x"
        )


def requests(prompt: bytes) -> dict[str, wire.Request]:
    """Each gives ANSWER_TOKENS tokens. What a table holds makes no difference to the work."""
    size = automaton.SIZES[1]
    classes = [int(symbol != automaton.END) for symbol in range(automaton.SYMBOLS)]
    endless = automaton.pack(classes, [[0, 0], [0, automaton.START]], size)

    def request(grammar: bytes = b"", biases: bytes = b"", **fields: Any) -> wire.Request:
        envelope = wire.Envelope(
            prompt_kind="text",
            prompt_size=len(prompt),
            max_tokens=ANSWER_TOKENS,
            sampling=wire.Sampling(temperature=0, ignore_eos=not grammar),
            grammar_size=len(grammar),
            biases=len(biases) // wire.BIAS.size,
            **fields,
        )
        return wire.Request(envelope, prompt, biases=biases, grammar=grammar)

    return {
        "plain": request(),
        "a grammar": request(grammar=endless, mark_controls=True),
        "hidden biases": request(biases=wire.pad_biases({5: 1}), hide_biases=True),
        "hidden lengths": request(prompt_buckets=wire.Buckets(), answer_buckets=wire.Buckets()),
    }


async def time_answer(pipeline: Pipeline, request: wire.Request) -> tuple[float, float]:
    """The CPU time to the first token, and the median for each further one."""
    start = process_time()
    _, *times, _ = [process_time() async for _ in pipeline.answer(request)]
    return times[0] - start, median(b - a for a, b in itertools.pairwise(times))


async def on_the_engine(pipeline: Pipeline) -> None:
    cases = requests(wire.pad(passages("code", 1000, 1)[0].encode()))
    rounds = [
        {name: await time_answer(pipeline, request) for name, request in cases.items()}
        for _ in range(1 + ROUNDS)
    ][1:]
    first, further = (median(each["plain"][part] for each in rounds) for part in (0, 1))
    print(f"plain: the first token {first * 1e3:.0f} ms, each further one {further * 1e3:.1f} ms")
    for name in list(cases)[1:]:
        first, further = (median(r[name][n] / r["plain"][n] for r in rounds) for n in (0, 1))
        print(f"{name}: the first token {first:.2f}x, each further one {further:.2f}x")


def main() -> None:
    for family, folder in tokenizer_folders(*FAMILIES):
        print(f"{family}: {in_the_tokenizer(folder)}", flush=True)
    torch.set_num_threads(1)
    model = read_model(find_model(HUB["smollm2"]), "smollm2")
    print("SmolLM2-135M on the embedded engine, in CPU time on one thread")
    with (
        Tokenizer.from_pretrained(model.folder) as tokenizer,
        closing(EmbeddedEngine(model)) as engine,
        closing(Pipeline(model, tokenizer, engine)) as pipeline,
    ):
        asyncio.run(on_the_engine(pipeline))


if __name__ == "__main__":
    main()
