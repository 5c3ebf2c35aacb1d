"""The tokenizers and texts that the benchmarks run on."""

import json
import sysconfig
import tarfile
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import hf_hub_download

from tools.testdata import FETCHED, find_folder

REPOSITORY = Path(__file__).parent.parent
DATA = find_folder() or FETCHED
FAMILIES = ("llama3", "qwen3", "gemma3", "phi3")
HUB = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}


def tokenizer_folders(*families: str) -> Iterator[tuple[str, Path]]:
    """Skips, saying so, those that the test data lacks."""
    for family in families:
        if family in HUB:
            yield family, Path(hf_hub_download(HUB[family], "tokenizer.json")).parent
        elif (archive := DATA / "tokenizers" / f"{family}.tar.xz").exists():
            with TemporaryDirectory() as scratch, tarfile.open(archive) as files:
                files.extractall(scratch, filter="data")
                yield family, Path(scratch, family)
        else:
            print(f"Skipped {family}: `make test-data` fetches its tokenizer.")


def kinds_of_text() -> tuple[str, ...]:
    if (DATA / "text").exists():
        return "prompts", "code", "JSON", "non-Latin"
    print("Only code is timed: `make test-data` fetches the other texts.")
    return ("code",)


def corpus(kind: str) -> str:
    if kind == "prompts":
        with (DATA / "text" / "prompts.jsonl").open(encoding="utf-8") as lines:
            return "\n\n".join(json.loads(line)["text"] for line in lines)
    files = {
        "code": sorted(Path(sysconfig.get_path("stdlib"), "asyncio").glob("*.py")),
        "JSON": [DATA / "text" / "json.txt"],
        "non-Latin": [
            DATA / "text" / "udhr" / f"{n}.txt" for n in ("cmn_hans", "rus", "jpn", "hin")
        ],
    }
    return "".join(file.read_text("utf-8") for file in files[kind])


def passages(kind: str, size: int, most: int) -> list[str]:
    """Distinct stretches of `size` bytes, less any cut character, spread over the corpus."""
    data = corpus(kind).encode()
    stride = max(size, len(data) // most)
    starts = range(0, len(data) - size + 1, stride)
    return [data[start : start + size].decode(errors="ignore") for start in starts]
