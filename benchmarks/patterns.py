"""Encoding with the newer families' pre-tokenizers, beside Llama-3.1's in the same run."""

from contextlib import ExitStack
from statistics import median
from time import thread_time

from benchmarks.inputs import kinds_of_text, passages, tokenizer_folders
from otro import SecretText, Tokenizer

BASELINE, NEWER = "llama3", ("gptoss", "deepseek_v3", "tekken")
LIMIT = 1.5


def seconds(tokenizer: Tokenizer, text: SecretText) -> float:
    """Of the encoding thread. With a warm pool it never waits, unless the machine is busy."""
    tokenizer.wait_ready()
    start = thread_time()
    tokenizer.encode_secret(text)
    taken = thread_time() - start
    tokenizer.wait_ready()  # Or its rebuilds would slow the next family.
    return taken


def main() -> None:
    print("Measured CPU time. Medians over passages, on which the families take turns.")
    print(f"Our limit: {LIMIT}x the time of {BASELINE}.")
    with ExitStack() as stack:
        loaded = {
            family: stack.enter_context(Tokenizer.from_pretrained(folder))
            for family, folder in tokenizer_folders(BASELINE, *NEWER)
        }
        if BASELINE not in loaded:
            return
        kinds = kinds_of_text()
        for kind, size in [*((kind, 4096) for kind in kinds), (kinds[0], 256), (kinds[0], 16384)]:
            texts = map(SecretText.seal, passages(kind, size, 60))
            rows = [[seconds(tokenizer, text) for tokenizer in loaded.values()] for text in texts]
            base, *others = map(median, zip(*rows, strict=True))
            ratios = (f"{n} {t / base:.2f}x" for n, t in zip([*loaded][1:], others, strict=True))
            print(f"  {kind:10}{size:6} B {BASELINE} {base * 1e3:5.2f} ms; {', '.join(ratios)}")


if __name__ == "__main__":
    main()
