"""Encoding, decoding and loading, beside tokenizers 0.23.3 in the same run."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean, median
from time import perf_counter, process_time

import tokenizers

from benchmarks.inputs import FAMILIES, HUB, kinds_of_text, passages, tokenizer_folders
from otro import SecretIds, SecretText, Tokenizer

DECODE_STEP = 0.008


def seconds(work: Callable[[], object]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def compare(ours: Tokenizer, reference: tokenizers.Tokenizer, texts: list[str]) -> str:
    """The two take turns on each text, so that the machine's moods hit both."""
    rows = []
    for text in texts:
        ours.wait_ready()
        start, cpu_start = perf_counter(), process_time()
        expected = reference.encode(text).ids
        middle, cpu_middle = perf_counter(), process_time()
        ids = ours.encode(text)
        end = perf_counter()
        ours.wait_ready()
        cpu_ratio = (process_time() - cpu_middle) / (cpu_middle - cpu_start)
        rows.append((middle - start, end - middle, cpu_ratio))
        if ids != expected:
            raise SystemExit("the ids differ from the reference's")
    theirs, latency, cpu = map(median, zip(*rows, strict=True))
    return (
        f"reference {theirs * 1e3:5.2f} ms, ours {latency * 1e3:5.2f} ms: "
        f"latency {latency / theirs:4.2f}x, CPU with rebuilds {cpu:5.2f}x"
    )


def load_times(folder: Path) -> str:
    def load_ours() -> None:
        with Tokenizer.from_pretrained(folder) as tokenizer:
            tokenizer.wait_ready()

    load_theirs = partial(tokenizers.Tokenizer.from_file, str(folder / "tokenizer.json"))
    pairs = [(seconds(load_theirs), seconds(load_ours)) for _ in range(3)]
    theirs, ours = map(median, zip(*pairs, strict=True))
    return f"reference {theirs:.2f} s, ours with a full pool {ours:.2f} s: {ours / theirs:.2f}x"


def detokenizing(ours: Tokenizer, text: str) -> str:
    ids = ours.encode_secret(SecretText.seal(text))
    stream = ours.decode_stream(stop=[SecretText(b"\0stop".ljust(64, b"\xff"))] * 4)
    tokens: list[SecretIds] = [ids[at : at + 1] for at in range(len(ids))]
    ours.wait_ready()
    start = process_time()
    each = mean(seconds(partial(stream.step, token)) for token in tokens)
    ours.wait_ready()
    cpu = (process_time() - start) / len(tokens)
    return (
        f"{each * 1e6:.0f} us a token with four stop strings, {each / DECODE_STEP:.2%} of an 8 ms "
        f"step ({cpu / DECODE_STEP:.2%} with rebuilds)"
    )


def main() -> None:
    print("Measured. Medians over distinct passages, each on a warm pool with default settings.")
    print("Our limits on 4 KB of prompts: latency 2.4x, CPU 12x; detokenizing 1%; loading 3x.")
    kinds = kinds_of_text()
    for family, folder in tokenizer_folders(*FAMILIES, *HUB):
        print(f"{family}\n  {'loading':17}{load_times(folder)}")
        reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        with Tokenizer.from_pretrained(folder) as ours:
            for kind, size in [*((kind, 4096) for kind in kinds), (kinds[0], 256)]:
                result = compare(ours, reference, passages(kind, size, 150))
                print(f"  {kind:10}{size:4} B {result}")
            print(f"  {'detokenizing':17}{detokenizing(ours, passages(kinds[0], 40_000, 1)[0])}")


if __name__ == "__main__":
    main()
