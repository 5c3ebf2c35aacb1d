"""Small tokenizers and texts that are made here, and that need no test data.

A real vocabulary has no token across a word boundary, so a missed boundary seldom changes its ids.
These are trained without boundaries, on few characters: nearly every wrong cut shows.
"""

import json
import random
from functools import cache

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from otro.stages import MARKER
from tests.tokenizer import expressions
from tests.tokenizer.expressions import LLAMA3, PUBLISHED

PIECES = [
    *"aaeelstrvmdSLT\u017f",
    *"    \n\n\r\t\u00a0\u3000\u0085\x1c\x00",
    *"0123\u0663\u00bd\U00011de0",
    *"''.-<>|_",
    *"\u00e9\u4e2d\u3042\U0001f600\u2581\ufffd",
    *"\u0301\u0323\u0338\u0334\u212b\u1112\u1161\u11ab\ud558\u0344\u0958\U0001d160\u1f82",
    *["'s", "'LL", "'re", "'ve", "  ", "\n\n"],
]
ADDED = ["<s>", "</s>", "<|end|>", "<|end|>>", "[l]", "[lr]", "<t>", "\t\t", "\t\t\t", "e\u0301.."]

FOLD = {"type": "Replace", "pattern": {"String": " "}, "content": MARKER}
PREPEND = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": MARKER}, FOLD]}


def text(rng, pieces, extra=()):
    """Draws from a few pieces at a time, so that runs and repeats are common."""
    pool = rng.sample([*PIECES, *extra], rng.choice([2, 4, 8, 30]))
    return "".join(rng.choices(pool, k=pieces))


def byte_level(prefix=False, regex=True):
    return {
        "type": "ByteLevel",
        "add_prefix_space": prefix,
        "trim_offsets": True,
        "use_regex": regex,
    }


def then_bytes(*before, regex):
    return {"type": "Sequence", "pretokenizers": [*before, byte_level(regex=regex)]}


def split(*patterns):
    return then_bytes(*map(expressions.split, patterns), regex=False)


def metaspace(scheme, splits):
    return {"type": "Metaspace", "replacement": MARKER, "prepend_scheme": scheme, "split": splits}


# name: byte-level or not, and what to set in tokenizer.json
STAGES = {
    "like-gpt2": (True, {"pre_tokenizer": byte_level()}),
    "like-roberta": (
        True,
        {
            "pre_tokenizer": byte_level(prefix=True),
            "post_processor": {
                "type": "RobertaProcessing",
                "cls": ["<s>", 1],
                "sep": ["</s>", 2],
                "trim_offsets": True,
                "add_prefix_space": True,
            },
        },
    ),
    "like-smollm2": (
        True,
        {"pre_tokenizer": then_bytes({"type": "Digits", "individual_digits": True}, regex=True)},
    ),
    "like-llama3": (True, {"pre_tokenizer": split(LLAMA3)}),
    "like-qwen": (
        True,
        {"normalizer": {"type": "NFC"}, "pre_tokenizer": split(LLAMA3.replace("{1,3}", ""))},
    ),
    "like-gptoss": (True, {"pre_tokenizer": split(*PUBLISHED["gptoss"])}),
    "like-deepseek": (True, {"pre_tokenizer": split(*PUBLISHED["deepseek_v3"])}),
    "removing": (
        True,
        {"pre_tokenizer": then_bytes(expressions.split(r"[\p{Han}-]|\t$", "Removed"), regex=True)},
    ),
    "like-gemma": (False, {"normalizer": FOLD}),
    "like-llama2": (False, {"normalizer": PREPEND}),
    "like-mistral": (False, {"pre_tokenizer": metaspace("first", False)}),
    "metaspace-split": (False, {"pre_tokenizer": metaspace("always", True)}),
}


@cache
def trained(is_byte_level):
    rng = random.Random(7)
    corpus = [text(rng, 12) for _ in range(6000)]
    tokenizer = Tokenizer(models.BPE())
    if is_byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        # What is left out here needs byte fallback.
        changes = {" ": MARKER, "\n": "", "\u3042": "", "\U0001d160": ""}
        corpus = [line.translate(str.maketrans(changes)) for line in corpus]
        options = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)]}
    trainer = trainers.BpeTrainer(vocab_size=4000, show_progress=False, **options)
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer.to_str()


def content(name):
    """The tokenizer.json of one of STAGES."""
    is_byte_level, parts = STAGES[name]
    file = json.loads(trained(is_byte_level)) | {"pre_tokenizer": None} | parts
    model = file["model"]
    if is_byte_level:
        file["decoder"] = byte_level()
    else:
        model["byte_fallback"] = True
        decoders = [{"type": "Replace", "pattern": {"String": MARKER}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if name != "like-gemma":
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        file["decoder"] = {"type": "Sequence", "decoders": decoders}
    if name in ("like-llama3", "like-gemma"):
        # Ranks out of order, and tokens that no merge reaches.
        tail = model["merges"][200:]
        random.Random(1).shuffle(tail)
        model["merges"][200:] = tail[100:]
        model["ignore_merges"] = is_byte_level
    if name == "like-smollm2":
        # Bytes without a token: U+0000 and the first byte of U+3000.
        def kept(token):
            return not {"\u0100", "\u00e3"} & set(token)

        model["vocab"] = {t: i for i, t in enumerate(filter(kept, model["vocab"]))}
        model["merges"] = [pair for pair in model["merges"] if kept("".join(pair))]
    file["added_tokens"] = [
        {
            "id": len(model["vocab"]) + number,
            "content": token,
            "special": token in ADDED[:3],
            "normalized": token in ("</s>", "<t>", "e\u0301.."),
            "lstrip": token in ("[l]", "[lr]"),
            "rstrip": token in ("<|end|>", "[lr]"),
            "single_word": False,
        }
        for number, token in enumerate(ADDED)
    ]
    return file


def write(file, folder):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(file))
    return folder
