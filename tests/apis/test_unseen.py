"""Hidden lengths and control tokens, from a stock client through an attested proxy."""

import openai
import pytest

from tests.service.servers import user


def test_the_tenant_gets_true_counts_and_the_engine_only_buckets(service):
    def ask(**extra):
        answer = service.openai.chat.completions.create(
            model="default", messages=user("Hi"), extra_body=extra
        )
        return answer.choices[0].message.content, answer.choices[0].finish_reason, answer.usage

    assert ask() == ask(hide_lengths=True) == ask(hide_lengths={"prompt": 256, "answer": 16})
    assert [len(job.prompt) for job in service.engine.jobs[1:]] == [64, 256]
    with pytest.raises(openai.BadRequestError, match="'doubling'"):
        ask(hide_lengths={"answer": 1})


@pytest.mark.parametrize(
    ("stop", "text"),
    [("<|im_start|>", "one two"), (" two<|im_start|>", "one"), ("<|box_end|>", "one two three")],
)
def test_a_control_token_as_a_stop_string(service, stop, text):
    service.say("one two<|im_start|> three")
    answer = service.http.post("/v1/completions", json={"prompt": "Count", "stop": stop}).json()
    assert (answer["choices"][0]["text"], answer["choices"][0]["finish_reason"]) == (text, "stop")


def test_a_message_is_continued(service):
    service.say(" sort them.")
    messages = [*user("Tidy my notes."), {"role": "assistant", "content": "First, I"}]
    answer = service.openai.chat.completions.create(
        model="default", messages=messages, extra_body={"continue_final_message": True}
    )
    assert service.prompt.endswith("<|im_start|>assistant\n<think>\n\n</think>\n\nFirst, I")
    assert (answer.choices[0].message.content, answer.usage.prompt_tokens) == (" sort them.", 20)
