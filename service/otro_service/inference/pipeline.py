"""The path of a request through the guest: encode, generate, decode, frame.

Text and ids are opaque buffers here. Nothing in this module looks inside one.
"""

import asyncio
import hmac
import logging
import secrets
import struct
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from functools import partial

from otro import SecretIds, SecretText, TextRefusedError, Tokenizer
from otro_protocol import wire
from otro_protocol.http.streaming import interleave
from otro_protocol.wire import AnswerHead, ApiError, Envelope, Frame, FrameKind
from otro_service.engines import Engine, Job, Step
from otro_service.inference.batched import Batched
from otro_service.inference.prefill import Prefill, Prompt
from otro_service.model import ServedModel
from otro_service.tenancy.quotas import Quota, Ticket
from otro_service.tuning import Budget, TuningCollector, autotune

log = logging.getLogger("otro")


class Pipeline:
    def __init__(
        self,
        model: ServedModel,
        tokenizer: Tokenizer,
        engine: Engine,
        prefill: Prefill | None = None,
    ) -> None:
        self.model, self.engine = model, engine
        self._tokenizer = tokenizer
        self.prefill = prefill or Prefill(tokenizer, engine, model.card.context_length)
        self.tuning_metrics: TuningCollector | None = None
        self._boot_secret = secrets.token_bytes(32)
        # The tokenizer's calls block. With threads of their own, answers don't wait for prompts.
        self._encoders = ThreadPoolExecutor(4, "otro-encode")
        self._decoders = ThreadPoolExecutor(2, "otro-decode")
        self._decode = Batched(self._decoders)

    def close(self) -> None:
        self._encoders.shutdown(cancel_futures=True)
        self._decoders.shutdown(cancel_futures=True)

    async def tune(self, budget: Budget) -> None:
        """Await it before the first request, on the loop that will serve. Raises StartError."""
        tuning = await autotune(self._tokenizer, self.engine, self.model, budget)
        self.prefill.overlap = tuning.plan.overlap
        self.tuning_metrics = TuningCollector(tuning, self._tokenizer, self.prefill)
        for line in tuning.report():
            log.info("%s", line)

    def check_ready(self) -> None:
        if not self.engine.alive:
            raise wire.engine_failed()

    async def answer(
        self, request: wire.Request, ticket: Ticket | None = None
    ) -> AsyncGenerator[bytes]:
        """Yields the answer's head, and then its frames. Without a ticket there are no limits."""
        envelope, ticket = request.envelope, ticket or Ticket(Quota())
        self.check_ready()
        self._check_biases(request.biases)
        salt = self._cache_salt(envelope, ticket.key)
        async with AsyncExitStack() as until_first_token, AsyncExitStack() as until_end:
            await until_first_token.enter_async_context(ticket.quota.window(envelope.prompt_size))
            prompt = await self._encode(request, salt, ticket, until_end)
            job = Job(
                prompt=prompt.ids,
                max_tokens=self._max_tokens(envelope, len(prompt.ids)),
                cache_salt=salt,
                sampling=envelope.sampling,
                top_logprobs=envelope.top_logprobs,
                biases=request.biases,
                unsafe_schema=request.unsafe_schema,
            )
            ticket.charge_prompt(len(prompt.ids))
            choices = [self._choice(request, prompt, job, index) for index in range(envelope.n)]
            frames = await until_end.enter_async_context(aclosing(interleave(choices)))
            frame: Frame | None
            frame = await anext(frames)
            await until_first_token.aclose()

            candidates = 0 if job.top_logprobs is None else 1 + job.top_logprobs
            sizes = len(frame.text), self._tokenizer.token_size, candidates
            head = AnswerHead(*sizes, len(prompt.ids))
            yield head.pack()
            try:
                while frame:
                    ticket.check_admitted()
                    if frame.kind in (FrameKind.TOKEN, FrameKind.END_TOKEN):
                        ticket.charge_token()
                    yield head.pack_frame(frame)
                    frame = await anext(frames, None)
            except ApiError:
                kind = FrameKind.ENGINE_FAILED if ticket.is_admitted() else FrameKind.REVOKED
                yield head.pack_frame(Frame(kind))
                raise

    async def _encode(
        self, request: wire.Request, salt: bytes, ticket: Ticket, until_end: AsyncExitStack
    ) -> Prompt:
        async def in_turn(work: Callable[[], SecretIds]) -> SecretIds:
            await ticket.quota.tokenizer.acquire()
            running = asyncio.get_running_loop().run_in_executor(self._encoders, work)
            # A thread can't be cancelled, so the turn lasts as long as it does.
            running.add_done_callback(lambda _: ticket.quota.tokenizer.release())
            return await asyncio.shield(running)

        envelope = request.envelope
        # A chat's template has written the special tokens; a completion's author writes them.
        is_chat = envelope.prompt_kind == "chat"
        source: SecretText | SecretIds = SecretText(
            request.prompt, request.control if is_chat else None
        )
        if envelope.prompt_kind == "ids":
            source = SecretIds(request.prompt[: 4 * envelope.prompt_ids])
            self._check_ids(source, "prompt")
        encoding = self.prefill.encode(
            source,
            cache_salt=salt,
            add_special_tokens=not is_chat,
            may_overlap=envelope.overlap,
            on_cost=ticket.charge_text,
            run=in_turn,
        )
        try:
            return await until_end.enter_async_context(encoding)
        except TextRefusedError as error:
            # The words were found before the refusal, which is a good part of the work.
            ticket.quota.text.charge(envelope.prompt_size)
            message = f"The tokenizer refused the prompt: {error}"
            raise ApiError(message, code="text_refused") from None

    async def _choice(
        self, request: wire.Request, prompt: Prompt, job: Job, index: int
    ) -> AsyncGenerator[Frame]:
        """One frame for each token, and a last one that says why the choice ended."""
        open_stream = partial(
            self._tokenizer.decode_stream,
            stop=[SecretText(stop) for stop in request.stops],
            after=None if request.envelope.prompt_kind == "chat" else job.prompt,
        )
        try:
            stream = await self._decode.call(open_stream)
        except TextRefusedError as error:
            raise ApiError(f"The tokenizer refused a stop string: {error}", param="stop") from None

        def decode(step: Step) -> Frame:
            if step.finish == "stop":
                blank = wire.PADDING * stream.frame_size
                return Frame(FrameKind.END_TOKEN, index, step.cached_tokens, blank)
            text = stream.step(step.token)
            spellings = b"" if step.candidates is None else self._tokenizer.spell(step.candidates)
            return Frame(FrameKind.TOKEN, index, step.cached_tokens, text, spellings, step.logprobs)

        async with aclosing(prompt.generate(_for_choice(job, index))) as steps:
            async for step in steps:
                yield await self._decode.call(partial(decode, step))
                if step.finish or stream.stopped:
                    break
            else:
                raise wire.engine_failed()
        text = await self._decode.call(stream.finish)
        kind = FrameKind.STOP if step.finish == "stop" or stream.stopped else FrameKind.LENGTH
        yield Frame(kind, index, step.cached_tokens, text)

    def _max_tokens(self, envelope: Envelope, prompt_tokens: int) -> int:
        if not prompt_tokens:
            raise ApiError("The prompt has no tokens.", param="prompt")
        context, wanted = self.model.card.context_length, envelope.max_tokens or 1
        if prompt_tokens >= context:
            raise _too_long(context, "the prompt alone takes all of it")
        if prompt_tokens + wanted > context:
            raise _too_long(
                context, f"the prompt has {prompt_tokens} and the answer needs {wanted}"
            )
        return envelope.max_tokens or context - prompt_tokens

    def _cache_salt(self, envelope: Envelope, tenant_key: bytes) -> bytes:
        """Cache hits show the host which requests begin alike, so the tenant must ask for them."""
        if envelope.cache_key is None:
            return secrets.token_bytes(32)
        return hmac.digest(self._boot_secret, envelope.cache_key.encode() + tenant_key, "sha256")

    def _check_biases(self, biases: bytes) -> None:
        ids = b"".join(biases[at : at + 4] for at in range(0, len(biases), wire.BIAS.size))
        self._check_ids(SecretIds(ids), "logit_bias")
        # A tenant runs its own gateway, and a NaN could take the engine down for everyone.
        if not all(abs(bias) <= wire.MAX_BIAS for (bias,) in struct.iter_unpack("<4xf", biases)):
            raise ApiError(f"A bias must be within ±{wire.MAX_BIAS}.", param="logit_bias")

    def _check_ids(self, ids: SecretIds, param: str) -> None:
        if not ids.all_below(limit := self.model.vocab_size):
            raise ApiError(f"Token ids must be below {limit}.", param=param)


def _for_choice(job: Job, index: int) -> Job:
    if job.sampling.seed is None:
        return job
    seed = (job.sampling.seed + index) % 2**63
    return replace(job, sampling=job.sampling.model_copy(update={"seed": seed}))


def _too_long(context: int, detail: str) -> ApiError:
    message = f"This model's maximum context length is {context} tokens, but {detail}."
    return ApiError(message, code="context_length_exceeded")
