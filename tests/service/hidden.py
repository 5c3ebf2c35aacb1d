"""What both real engines must do with the later features of the wire format, on the tiny model.

Each check sends its requests together. The references are transformers and `Automaton`.
"""

import asyncio
import os
import struct

import pytest
import torch
from transformers import AutoModelForCausalLM

from otro import SecretIds
from otro_protocol import automaton, wire
from otro_protocol.automaton import Automaton
from otro_protocol.wire import Buckets, FrameKind, Sampling
from otro_service.engines import Job
from otro_service.engines.steering import token_symbols
from tests.service import tiny
from tests.service.padded import ask, completion, texts
from tests.service.tables import hostile_tables, random_table, spelling_table

GREEDY = Sampling(temperature=0)


@torch.inference_mode()
def check_answer(network, symbols, job, answer):
    """Each token is allowed and, if the job is greedy, the best that is."""
    prompt = job.prompt.reveal()
    logits = network(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    for token, bias in wire.BIAS.iter_unpack(job.biases):
        logits[:, token] += bias
    grammar, state = job.grammar and Automaton(job.grammar), automaton.START
    for at, (scores, token) in enumerate(zip(logits, answer, strict=True)):
        seen, penalty = list({*prompt, *answer[:at]}), job.sampling.repetition_penalty
        scores[seen] = torch.where(scores > 0, scores / penalty, scores * penalty)[seen]
        if grammar:
            scores[~torch.tensor(grammar.allowed(symbols, state))] = -torch.inf
            state = grammar.walk(symbols[token], state)
        slack = 1e-3 if job.sampling.temperature == 0 else 1e3
        assert scores[token] > scores.max() - slack, (at, answer)
    assert len(answer) == job.max_tokens or answer[-1] == tiny.END_ID


async def check_steering(pipeline):
    def job(length, sampling=GREEDY, **steering):
        ids = SecretIds.seal(range(length, 2 * length))
        return Job(ids, 14, os.urandom(8), sampling, **steering)

    biases = wire.pad_biases({70: 6.0, 300: -100.0, 2: 4.5})
    penalised = Sampling(temperature=0, repetition_penalty=1.5)
    warm = Sampling(temperature=1.5, top_p=0.9, top_k=50, min_p=0.01)
    jobs = [
        job(31, grammar=random_table(1)),
        job(30),
        job(90, grammar=random_table(2, states=6000, width=40), biases=biases),
        job(29, penalised, biases=biases),
        job(28, warm, grammar=random_table(3, dead=0.7, may_end=0.2)),
        *(job(27, grammar=table) for table in hostile_tables()),
        job(26, warm, grammar=spelling_table(b"dead")),
        job(25, biases=wire.BIAS.pack(9, 100)),
    ]

    async def answer(job):
        return [step.token.reveal()[0] async for step in pipeline.engine.generate(job)]

    answers = await asyncio.gather(*map(answer, jobs))
    folder = pipeline.model.folder
    network = AutoModelForCausalLM.from_pretrained(folder)
    symbols = token_symbols(folder, [tiny.END_ID], tiny.NETWORK["vocab_size"])
    for each, tokens in zip(jobs, answers, strict=True):
        check_answer(network, symbols, each, tokens)
    assert len(answers[0]) == len(answers[2]) == 14, answers
    assert answers[-3:-1] == [[tiny.END_ID], [*answers[-2][:-1], tiny.END_ID]]


async def check_control_tokens(pipeline):
    table = spelling_table([*b"a", automaton.CONTROL, *b"<|c|>b", automaton.END])
    request = completion("Hi", grammar=table, mark_controls=True, n=2, max_tokens=8)
    assert texts((await ask(pipeline, request))[1]) == [b"a\xfe<|c|>b"] * 2


async def check_hidden_lengths(pipeline):
    ending = {"biases": wire.pad_biases({tiny.END_ID: 5.0}), "sampling": GREEDY}
    penalised = Sampling(temperature=0, repetition_penalty=2, frequency_penalty=1)
    cases = [
        # With these steps, whole chunks of the prefill are pads, or just one token is, or none.
        ("A", 128, ending),
        (tiny.TEXT * 4, 64, {"sampling": penalised, "top_logprobs": 2}),
        (list(range(40, 71)), 32, {"sampling": GREEDY, "grammar": random_table(4, may_end=1)}),
        (list(range(40, 72)), 32, {"sampling": GREEDY, "stops": [*"aeiost"]}),
        ("never reads", 16, {"sampling": Sampling(seed=5), "n": 2}),
    ]

    async def compare(prompt, step, options):
        hiding = {"prompt_buckets": Buckets(step=step), "answer_buckets": Buckets(step=8)}
        (head, frames), (padded_head, padded) = await asyncio.gather(
            ask(pipeline, completion(prompt, max_tokens=12, **options)),
            ask(pipeline, completion(prompt, max_tokens=12, **options, **hiding)),
        )
        assert padded_head == head
        for plain, hidden in zip(frames, padded, strict=True):
            assert len(hidden) == 1 + (8 if len(plain) <= 9 else 12)
            assert {frame.kind for frame in hidden[len(plain) :]} <= {FrameKind.PADDING}
            for one, other in zip(plain, hidden, strict=False):
                assert (one.kind, one.text) == (other.kind, other.text)
                if one.kind == FrameKind.TOKEN and head.candidates:
                    assert one.spellings == other.spellings
                    ours, theirs = (struct.unpack("<3f", f.logprobs) for f in (one, other))
                    assert ours == pytest.approx(theirs, abs=1e-3)
        return frames[0][-1].kind

    endings = await asyncio.gather(*(compare(*case) for case in cases))
    assert set(endings) == {FrameKind.STOP, FrameKind.LENGTH}


async def check_echo(pipeline):
    network = AutoModelForCausalLM.from_pretrained(pipeline.model.folder)

    async def compare(ids, **options):
        request = completion(ids, echo=True, top_logprobs=2, sampling=GREEDY, **options)
        _, (frames, *_) = await ask(pipeline, request)
        rows = [frame for frame in frames if frame.kind == FrameKind.PROMPT_TOKEN]
        assert len(rows) == (128 if "prompt_buckets" in options else len(ids))
        assert len(frames) == len(rows) + options["max_tokens"] + 1
        with torch.inference_mode():
            logprobs = network(torch.tensor([ids])).logits[0].log_softmax(1)
        chosen = [*ids[1:], int(logprobs[-1].argmax())]
        for frame, row, token in zip(
            frames[len(rows) - len(ids) + 1 : -1], logprobs, chosen, strict=False
        ):
            ranked = [token, *row.topk(2).indices.tolist()]
            assert frame.spellings == pipeline._tokenizer.spell(SecretIds.seal(ranked))
            assert struct.unpack("<3f", frame.logprobs) == pytest.approx(row[ranked], abs=1e-3)

    long, key = list(range(200, 300)), "0" * 64
    await compare(long, max_tokens=1, cache_key=key)
    await asyncio.gather(
        compare(long, max_tokens=1, cache_key=key, n=2),
        compare([7], max_tokens=1),
        compare(long[:9], max_tokens=0),
        compare(long[:70], max_tokens=1, prompt_buckets=Buckets(step=128)),
    )


async def check_min_tokens(pipeline):
    async def kinds(least, **options):
        biases = wire.pad_biases({tiny.END_ID: 100.0})
        request = completion("Hi", biases=biases, min_tokens=least, max_tokens=8, **options)
        return [frame.kind for frame in (await ask(pipeline, request))[1][0]]

    ending, hiding = [FrameKind.END_TOKEN, FrameKind.STOP], {"answer_buckets": Buckets(step=8)}
    assert await asyncio.gather(kinds(0), kinds(3), kinds(8), kinds(5, **hiding)) == [
        ending,
        [FrameKind.TOKEN] * 3 + ending,
        [FrameKind.TOKEN] * 8 + [FrameKind.LENGTH],
        [FrameKind.TOKEN] * 5 + ending + [FrameKind.PADDING] * 2,
    ]


CHECKS = [check_steering, check_control_tokens, check_hidden_lengths, check_echo, check_min_tokens]
