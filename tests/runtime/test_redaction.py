import pytest

from mrsearch_jax.config import default_config
from mrsearch_jax.runtime.redaction import missing_variable, redacted, with_references, with_secrets

KEY = "9f8e7d6c5b4a39281706"


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"serper_api_key": "MADE-UP-KEY-123"}, {"serper_api_key": "<hidden>"}),
        ({"db": {"password": "otter", "port": 5}}, {"db": {"password": "<hidden>", "port": 5}}),
        ({"apiKeys": ["a", "b"], "hf_token": KEY}, {"apiKeys": ["<hidden>"] * 2, "hf_token": "<hidden>"}),
        (
            {"headers": {"X-API-KEY": "a", "Authorization": "b"}},
            {"headers": {"X-API-KEY": "<hidden>", "Authorization": "<hidden>"}},
        ),
        ({"judge": f"sk-{KEY}"}, {"judge": "<hidden>"}),
        ({"url": f"https://me:otter@host/s?q=1&key={KEY}"}, {"url": "https://<hidden>@host/s?q=1&key=<hidden>"}),
        ({"options": "size=6,api_key=abc,mines=3"}, {"options": "size=6,api_key=<hidden>,mines=3"}),
    ],
)
def test_a_secret_is_known_by_its_name_or_its_form(options, shown):
    assert redacted(options) == shown


def test_other_settings_stay():
    options = {"stop_token": "</s>", "answer_key": "golden_answers_of_test", "max_tokens": 9, "author": "Ann"}
    options |= {"api_key": "", "path": "/data/task-2024-01-01-second-try/hf_model_of_the_second_try"}
    config = default_config().to_dict() | {"options": options}
    assert redacted(config) == config


def test_a_secret_from_the_environment_is_saved_by_name_and_read_back(monkeypatch):
    def config(key):
        return {"options": {"serper": key, "urls": [f"https://host/{key}"]}, "env": {"options": f"a=1,b={key}"}}

    monkeypatch.setenv("SERPER_API_KEY", KEY)
    saved = with_references(config(KEY))
    assert saved == config("<secret from $SERPER_API_KEY>") and redacted(config(KEY)) == config("<hidden>")
    monkeypatch.setenv("SERPER_API_KEY", "a newer key")
    assert with_secrets(saved) == config("a newer key")
    monkeypatch.delenv("SERPER_API_KEY")
    assert missing_variable(with_secrets(saved)) == "SERPER_API_KEY"
