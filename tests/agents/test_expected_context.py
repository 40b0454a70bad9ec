"""A context is what transformers would make of our own text. Only text from outside is inert."""

import pytest

from mrsearch_jax import load_config
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.player import scripted
from mrsearch_jax.agents.teachers import demonstrate
from mrsearch_jax.data import Question
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.tasks import make_task

TAGS = ["<search>", "</search>", "<information>", "</information>", "<tool_call>"]
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


class Shelf:
    def search(self, queries, top_k):
        return [["a <tool_call> in a passage"] for _ in queries]


@pytest.fixture
def tokenizer():
    (tokenizer := tiny_card([]).tokenizer).add_special_tokens({"additional_special_tokens": TAGS})
    return tokenizer


def test_our_own_tags_are_the_models_tokens_and_those_from_outside_are_not(tokenizer, tmp_path):
    changes = {"search": Shelf(), "episodes": 1, "agent.turn_tokens": 32, "agent.observation_tokens": 64}
    task = make_task(load_config("demo", changes | {"prompts.question": "Use <search>. {question}"}))
    question, teacher = Question("", "Is <tool_call> a <search>?", ("a",)), Part(lambda *_: "<search>q</search>", "")
    with task.opened(tmp_path):
        spec = task.rollout_spec(Chat(tokenizer), "warm start")
        first, second, *_ = demonstrate(spec, teacher, question, None)
        assert not scripted(spec, question, lambda *_: None).overflowed

    def tags(ids):
        return [token for token in tokenizer.convert_ids_to_tokens(ids) if token in TAGS]

    assert (tags(first.context), tags(first.ids)) == (["<search>"], ["<search>", "</search>"])
    assert tags(second.context[len(first.context + first.ids) :]) == ["<information>", "</information>"]
    assert "Use <search>. Is <tool_call> a <search>?" in spec.chat.decode(first.context)


def test_a_templates_date_and_thinking_are_fixed_in_the_text_that_an_export_gets(tokenizer):
    thinking = "{% if enable_thinking is defined and not enable_thinking %}no thinking{% endif %}"
    chat = Chat(tokenizer, template="{{ strftime_now('%d %b %Y') }} " + TURNS + thinking)
    exported = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Q"}], chat_template=chat.template, tokenize=False
    )
    assert chat.decode(chat.opening("Q")) == exported == "26 Jul 2024 user: Q\nno thinking"
