import copy
import random

import pytest
from qwen import END_OF_TEXT, IM_END, SPECIAL, UNMARKED, save_qwen
from toys import SMOL
from transformers import AutoTokenizer

from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.errors import UserError
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.tasks import relations as world

TAGS = ["<search>", "</search>", "<answer>", "</answer>"]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory, unavailable):
    return AutoTokenizer.from_pretrained(save_qwen(tmp_path_factory.mktemp("qwen"), unavailable))


@pytest.fixture(scope="module")
def tiny():
    return tiny_card([*TAGS, *world.make({}).words]).tokenizer


def mixtures(pieces):
    rng = random.Random(0)
    return ["".join(rng.choices(pieces, k=rng.randint(1, 8))) for _ in range(200)]


def as_transformers_would(tokenizer, chat, *messages):
    messages = [{"role": role, "content": content} for role, content in messages]
    encoded = tokenizer.apply_chat_template(messages, chat_template=chat.template, add_generation_prompt=True)
    return tuple(encoded["input_ids"])


def test_qwens_control_tokens_come_only_from_its_template(qwen):
    chat = Chat(qwen, [END_OF_TEXT])
    assert chat.encode("Hello, world!") == (9707, 11, 1879, 0)
    assert chat.end_tokens == {END_OF_TEXT, IM_END}
    control = [token for token in chat.opening("") if token >= END_OF_TEXT]
    for text in SPECIAL + UNMARKED + mixtures([*SPECIAL, *UNMARKED, *TAGS, " ", "\n", "語", "<|"]):
        assert max(chat.encode(text) + chat.shorten(text, 5)) < END_OF_TEXT
        assert chat.decode(chat.encode(text)) == text
        assert [token for token in chat.opening(text) if token >= END_OF_TEXT] == control
    # The model may still write them, and the tokenizer itself is as it was.
    assert qwen.encode("<tool_call>") == [151657]
    assert chat.decode([151657]) == qwen.decode([151657], skip_special_tokens=True) == "<tool_call>"


@pytest.mark.parametrize("template", ["", "plain"])
def test_an_opening_has_the_tokens_that_a_server_would_make(qwen, template):
    chat = Chat(qwen, template=template)
    for text in mixtures(["Who", " is", "?", "\n", " ", ":", "12"]):
        assert chat.opening(text) == as_transformers_would(qwen, chat, ("user", text))


def test_the_tiny_models_words_and_tags_stay_whole(tiny):
    chat, words = Chat(tiny), [*TAGS, *world.make({}).words]
    assert [chat.encode(word) for word in words] == [(tiny.convert_tokens_to_ids(word),) for word in words]
    for text in mixtures([*words, "?", "\n", "user"]):
        assert list(chat.encode(text)) == tiny.encode(text)
        assert chat.opening(text) == as_transformers_would(tiny, chat, ("user", text))


def test_a_base_model_without_a_template_gets_the_plain_one():
    tokenizer = AutoTokenizer.from_pretrained(SMOL.removesuffix("-Instruct"))
    chat = Chat(tokenizer, system="Be brief.")
    assert tokenizer.chat_template is None
    assert chat.decode(chat.opening("Why?")) == "<|endoftext|>System:\nBe brief.\n\nUser:\nWhy?\n\nAssistant:\n"
    assert chat.decode(chat.follow_up("Sure?")) == "\n\nUser:\nSure?\n\nAssistant:\n"
    assert chat.end_tokens == {tokenizer.eos_token_id}


def test_a_system_prompt_is_text_and_replaces_the_templates_own():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    system = "Say \"{{ 6 * 7 }}\" %} {# 'é' \\n 🧪\r\n\x1b{% endif %}"
    chat = Chat(tokenizer, system=system)
    assert chat.opening("Why?") == as_transformers_would(
        tokenizer, Chat(tokenizer), ("system", system), ("user", "Why?")
    )
    assert chat.follow_up("Sure?") == Chat(tokenizer).follow_up("Sure?")
    other = [("system", "Other."), ("user", "Why?")]
    assert as_transformers_would(tokenizer, chat, *other) == as_transformers_would(tokenizer, Chat(tokenizer), *other)


def test_a_given_template_decides_the_format_and_what_ends_a_turn(tiny):
    template = "\n\n{% for m in messages %}[{{ m.role }}] {{ m.content }}<|im_start|>{% endfor %}>"
    chat = Chat(tiny, template=template, system="S")
    assert chat.decode(chat.opening("Q")) == "\n\n[system] S<|im_start|>[user] Q<|im_start|>>"
    assert chat.end_tokens == set(tiny.convert_tokens_to_ids(["<|im_start|>", "<|endoftext|>"]))


def test_of_several_templates_the_default_is_used(tiny):
    several = copy.deepcopy(tiny)
    several.chat_template = {"tool_use": "{{ 1 / 0 }}", "default": tiny.chat_template}
    assert Chat(several, system="S").opening("Q") == Chat(tiny, system="S").opening("Q")


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("{% for m in messages %}", "config.chat.template fails: Unexpected end"),
        ("{{ raise_exception('No system role') }}", "config.chat.template fails: No system role"),
        ("my_template.jinja", "must be Jinja text"),
        ("{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}", "config.chat.system"),
    ],
)
def test_a_template_that_cannot_work_is_refused(tiny, template, named):
    with pytest.raises(UserError, match=named):
        Chat(tiny, template=template, system="Be brief.")


def test_any_tokens_read_as_the_tokenizer_reads_them():
    tokenizer = tiny_card(["né", " two words"]).tokenizer
    chat, rng = Chat(tokenizer), random.Random(0)
    parts = [*([token] for token in range(len(tokenizer))), *(tokenizer.encode(text) for text in "é日😀\ufffd" * 20)]
    for _ in range(2000):
        tokens = [token for part in rng.choices(parts, k=rng.randint(0, 4)) for token in part]
        assert chat.decode(tokens) == tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False)
