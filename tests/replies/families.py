"""A reply of each family, with reasoning where it has any, some content and two calls."""

import json
from dataclasses import dataclass

from tests.replies.replying import ARGUMENTS, MARKER, card_of

JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
RAW = {key: v if isinstance(v, str) else json.dumps(v) for key, v in ARGUMENTS.items()}
KEYWORDS = ", ".join(f"{key}={json.dumps(v)}" for key, v in ARGUMENTS.items()).replace("tr", "Tr")
CALLS = [("save_note", ARGUMENTS), ("list-notes", {})]
OBJECTS = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in CALLS]


def tags(spelling):
    return "".join(
        spelling.format(key=key, raw=raw, is_string=json.dumps(isinstance(ARGUMENTS[key], str)))
        for key, raw in RAW.items()
    )


@dataclass
class Family:
    reply: str
    # vLLM's parsers of calls and of reasoning.
    in_vllm: tuple[str, str | None]
    reasoning: str = "Hm."
    content: str = "On it."
    calls: int = 2
    # What its template holds besides the markers of this reply.
    signs: str = ""

    def card(self, are_special=True, **more):
        """Its template only names the markers, as some real ones do."""
        source = f"{{# {self.reply} {self.signs} #}}{{{{ tools }}}}{{{{ messages[0].content }}}}"
        return card_of(source, MARKER.findall(source) * are_special, **more)

    @property
    def expected(self):
        return self.reasoning, self.content, CALLS[: self.calls]


def dsml(section):
    parameter = '<｜DSML｜parameter name="{key}" string="{is_string}">{raw}</｜DSML｜parameter>\n'
    return (
        f"<think>Hm.</think>On it.\n\n<｜DSML｜{section}>\n"
        f'<｜DSML｜invoke name="save_note">\n{tags(parameter)}</｜DSML｜invoke>\n'
        f'<｜DSML｜invoke name="list-notes">\n</｜DSML｜invoke>\n</｜DSML｜{section}>'
    )


def xml(tag, margin):
    parameters = tags(f"<parameter={{key}}>{margin}{{raw}}{margin}</parameter>\n")
    return (
        f"On it.\n\n<{tag}>\n<function=save_note>\n{parameters}</function>\n</{tag}>\n"
        f"<{tag}>\n<function=list-notes>\n</function>\n</{tag}>"
    )


QUOTE = '<|"|>'
FAMILIES = {
    "Hermes": Family(
        "<think>\nHm.\n</think>\n\nOn it.\n"
        + "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in OBJECTS),
        ("hermes", "qwen3"),
    ),
    "bare JSON": Family("; ".join(OBJECTS), ("llama3_json", None), "", ""),
    "Granite 3": Family(f"<|tool_call|>[{', '.join(OBJECTS)}]", ("granite", None), "", ""),
    "Qwen3-Coder": Family(
        "<think>\nHm.\n</think>\n\n" + xml("tool_call", "\n"), ("qwen3_coder", "qwen3")
    ),
    "Seed": Family(
        "<seed:think>Hm.</seed:think>" + xml("seed:tool_call", ""), ("seed_oss", "seed_oss")
    ),
    "GLM": Family(
        "<think>Hm.</think>On it.<tool_call>save_note"
        + tags("<arg_key>{key}</arg_key><arg_value>{raw}</arg_value>")
        + "</tool_call><tool_call>list-notes</tool_call>",
        ("glm47", "glm45"),
    ),
    "Harmony": Family(
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>"
        "On it.<|end|><|start|>assistant<|channel|>commentary to=functions.save_note "
        f"<|constrain|>json<|message|>{JSON}",
        ("openai", "openai_gptoss"),
        calls=1,
        signs="<|channel|>final",
    ),
    "Mistral": Family(
        f"[THINK]Hm.[/THINK]On it.[TOOL_CALLS]save_note[ARGS]{JSON}"
        "[TOOL_CALLS]list-notes[ARGS]{}",
        ("mistral", "mistral"),
    ),
    "Mistral Nemo": Family(f"[TOOL_CALLS][{', '.join(OBJECTS)}]", ("mistral", None), "", ""),
    "Gemma 4": Family(
        "<|channel>thought\nHm.<channel|>On it.<|tool_call>call:save_note{count:3,done:true,"
        f"tags:[{QUOTE}a{QUOTE},{QUOTE}b c{QUOTE}],text:{QUOTE}{RAW['text']}{QUOTE},"
        f"zip:{QUOTE}0150{QUOTE}}}<tool_call|><|tool_call>call:list-notes{{}}<tool_call|>",
        ("gemma4", "gemma4"),
    ),
    "Kimi": Family(
        "<think>Hm.</think>On it.<|tool_calls_section_begin|><|tool_call_begin|>"
        f"functions.save_note:0<|tool_call_argument_begin|>{JSON}<|tool_call_end|>"
        "<|tool_call_begin|>functions.list-notes:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
        ("kimi_k2", "kimi_k2"),
    ),
    "DeepSeek V3.1": Family(
        "On it.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>save_note<｜tool▁sep｜>"
        f"{JSON}<｜tool▁call▁end｜><｜tool▁call▁begin｜>list-notes<｜tool▁sep｜>{{}}"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ("deepseek_v31", None),
        "",
    ),
    "DeepSeek V3": Family(
        "On it.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>save_note\n"
        f"```json\n{JSON}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>"
        "list-notes\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ("deepseek_v3", None),
        "",
    ),
    "DeepSeek V3.2": Family(dsml("function_calls"), ("deepseek_v32", "deepseek_r1")),
    "DeepSeek V4": Family(dsml("tool_calls"), ("deepseek_v4", "deepseek_r1")),
    "Llama 4": Family(
        f"[save_note({KEYWORDS})]", ("llama4_pythonic", None), "", "", 1, "<|header_start|>"
    ),
    "OLMo 3": Family(
        f"<function_calls>save_note({KEYWORDS})</function_calls>", ("olmo3", None), "", "", 1
    ),
    "LFM": Family(
        f"<|tool_call_start|>[save_note({KEYWORDS})]<|tool_call_end|>On it.",
        ("lfm2", None),
        "",
        calls=1,
    ),
}
