"""Twenty tenants keep 200 streams open on a paced engine, and then another tenant floods it.

The guest, the twenty and the flooder are three processes, joined by real TLS. Each tenant attests
the guest and uses the gateway's own client, but skips OpenAI's JSON, which is its laptop's work.
"""

import asyncio
import json
import logging
import multiprocessing
import random
import re
import statistics
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from time import monotonic

import httpx
import tokenizers
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from huggingface_hub import snapshot_download

from otro import Tokenizer
from otro_base import keys
from otro_client.apis.parameters import CompletionParameters
from otro_client.apis.prompts import Prompts
from otro_client.session.attesting import AttestingTransport
from otro_client.session.guest import GuestClient
from otro_client.session.profile import Profile, ensure_key
from otro_protocol import wire
from otro_protocol.http.server import listen
from otro_protocol.tenants import SignedTenants, Tenant, Tenants
from otro_service.engines.paced import Pace, PacedEngine
from otro_service.inference.pipeline import Pipeline
from otro_service.local.cli import DEMO_MODEL
from otro_service.local.simulated import Replica, serving_simulated
from otro_service.model import read_model

TENANTS, STREAMS_EACH, FLOOD_CONNECTIONS = 20, 10, 100
PROMPT_WORDS, ANSWER_TOKENS = (32, 512), (30, 90)
# Slower than a GPU, so that two cores can carry both ends of every stream.
PACE = Pace(step_seconds=0.1, cache_blocks=2048)
WARM_SECONDS, PHASE_SECONDS = 10, 12
# The words in each of the flooder's prompts.
PHASES = {"no flood": 0, "flood of short prompts": 256, "flood of long prompts": 2048, "after": 0}
LIMIT = 2.0

_WORDS = ("river", "stone", "cloud", "north", "green", "seven", "paper", "light", "small", "house")


# The heading says that the evidence is simulated; each tenant need not.
logging.getLogger("otro").setLevel(logging.ERROR)


def _serve(folder: Path, operator_key: str, tenants: bytes, parent: Connection) -> None:
    async def serve(pipeline: Pipeline) -> None:
        async with serving_simulated(
            pipeline, listen(), listen(), operator_key=operator_key, tenants=tenants
        ) as replica:
            parent.send(replica)
            await asyncio.to_thread(parent.recv)

    model = read_model(folder, "paced", 8192)
    with (
        Tokenizer.from_pretrained(folder) as tokenizer,
        closing(Pipeline(model, tokenizer, PacedEngine(PACE))) as pipeline,
    ):
        asyncio.run(serve(pipeline))


async def _connect(stack: AsyncExitStack, profile: Path) -> tuple[GuestClient, Prompts]:
    guest = GuestClient(await stack.enter_async_context(AttestingTransport(profile).client()))
    return guest, Prompts(await guest.card())


def _request(prompts: Prompts, text: str, tokens: int) -> wire.Request:
    body = json.dumps({"prompt": text, "max_tokens": tokens}).encode()
    return prompts.completion(CompletionParameters.parse(body))[0]


def _flood(profile: Path, words: int, seconds: float) -> Counter[str]:
    """Never waits between requests, whatever it is told."""
    outcomes: Counter[str] = Counter()

    async def hammer(guest: GuestClient, request: wire.Request) -> None:
        while True:
            try:
                async for _ in guest.generate(request):
                    pass
                outcomes["answered"] += 1
            except wire.ApiError as error:
                outcomes[f"{error.status} {'with' if error.retry_after else 'NO'} Retry-After"] += 1

    async def run() -> None:
        async with AsyncExitStack() as stack:
            guest, prompts = await _connect(stack, profile)
            request = _request(prompts, " flood" * words, 8)
            tasks = [asyncio.create_task(hammer(guest, request)) for _ in range(FLOOD_CONNECTIONS)]
            await asyncio.sleep(seconds)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    asyncio.run(run())
    return outcomes


@dataclass
class _Study:
    reference: tokenizers.Tokenizer
    running: bool = True
    first_token_seconds: list[float] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)

    async def stream(self, guest: GuestClient, prompts: Prompts, label: str) -> None:
        """The engine repeats a prompt, and each prompt is unique, so a mix-up would show."""
        chance = random.Random(label)
        await asyncio.sleep(chance.uniform(0, WARM_SECONDS / 2))
        while self.running:
            words = chance.choices(_WORDS, k=chance.randint(*PROMPT_WORDS))
            text, tokens = " ".join([label, *words]), chance.randint(*ANSWER_TOKENS)
            request, parts = _request(prompts, text, tokens), list[str]()
            times, started = self.first_token_seconds, monotonic()
            try:
                async for event in guest.generate(request):
                    if not parts:
                        times.append(monotonic() - started)
                    parts.append(event.text)
            except wire.ApiError as error:
                self.outcomes[f"lost ({error.code})"] += 1
                continue
            expected = self.reference.decode((self.reference.encode(text).ids * tokens)[:tokens])
            self.outcomes["right" if "".join(parts) == expected else "wrong"] += 1


async def _measure(study: _Study, replica: Replica, profiles: list[Path], flooder: Path) -> None:
    async with AsyncExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        elsewhere = stack.enter_context(ProcessPoolExecutor(1, spawn))
        await asyncio.wrap_future(elsewhere.submit(_flood, flooder, 1, 0))
        operator = await stack.enter_async_context(httpx.AsyncClient(trust_env=False))
        streams = []
        for profile in profiles:
            client = await _connect(stack, profile)
            streams += [study.stream(*client, f"{profile.name}/{n}") for n in range(STREAMS_EACH)]
        running = asyncio.gather(*streams)
        await asyncio.sleep(WARM_SECONDS)

        print(f"{'':24}requests  p50 TTFT  p99 TTFT  ratio  streams  guest's memory  flooder")
        baseline = 0.0
        for phase, words in PHASES.items():
            times = study.first_token_seconds = []
            flood = elsewhere.submit(_flood, flooder, words, PHASE_SECONDS) if words else None
            await asyncio.sleep(PHASE_SECONDS)
            metrics = (await operator.get(f"{replica.operator}/metrics")).text
            outcomes = dict(await asyncio.wrap_future(flood)) if flood else ""
            p99 = statistics.quantiles(times, n=100, method="inclusive")[98]
            baseline = baseline or p99
            under_way = _total(metrics, r'otro_tenant_answers\{tenant="t\d+"\}')
            memory = _total(metrics, "process_resident_memory_bytes")
            print(
                f"{phase:24}{len(times):8}{statistics.median(times) * 1e3:7.0f} ms"
                f"{p99 * 1e3:7.0f} ms{p99 / baseline:6.2f}x{under_way:9.0f}"
                f"{memory / 1e6:13.1f} MB  {outcomes}"
            )
        study.running = False
        await running
    print(f"Answers: {dict(study.outcomes)}. Our limit for the ratio is {LIMIT}x.")
    if set(study.outcomes) != {"right"}:
        raise SystemExit("Answers were lost or mixed up.")


def _total(metrics: str, name: str) -> float:
    return sum(map(float, re.findall(rf"^{name} (\S+)", metrics, re.MULTILINE)))


def main() -> None:
    print(f"Tenants: {TENANTS} x {STREAMS_EACH} streams. Simulated evidence; modelled {PACE}")
    folder = Path(snapshot_download(DEMO_MODEL, allow_patterns=["*.json"], ignore_patterns="*/*"))
    operator_key, spawn = Ed25519PrivateKey.generate(), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        names = [*(f"t{number}" for number in range(TENANTS)), "flooder"]
        profiles = [Path(scratch, name) for name in names]
        table = {path.name: Tenant(keys=(keys.public(ensure_key(path)),)) for path in profiles}
        tenants = SignedTenants.sign(Tenants(serial=1, tenants=table), operator_key).to_bytes()
        ours, theirs = spawn.Pipe()
        arguments = folder, keys.public(operator_key), tenants, theirs
        guest = spawn.Process(target=_serve, args=arguments, daemon=True)
        guest.start()
        theirs.close()
        replica: Replica = ours.recv()
        for path in profiles:
            Profile(
                url=replica.tenants,
                releases=(replica.release_digest,),
                models=(replica.model_root_hash,),
                unsafe_allow_simulated=True,
            ).save(path)
        study = _Study(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")))
        try:
            asyncio.run(_measure(study, replica, profiles[:-1], profiles[-1]))
        finally:
            ours.send("stop")
            guest.join()


if __name__ == "__main__":
    main()
