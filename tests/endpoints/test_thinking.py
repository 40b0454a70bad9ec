import pytest
from endpoint import endpoint

from mrsearch_jax import load_policy


@pytest.mark.parametrize("thinking", [False, True])
def test_the_endpoint_is_told_whether_to_think(thinking):
    changes = {"agent.use_search": False, "episodes": 1, "chat.thinking": thinking}
    with endpoint(lambda _: "<answer>a</answer>") as server:
        load_policy(server.model, changes, config="demo").ask("x")
    assert server.requests[0]["chat_template_kwargs"] == {"enable_thinking": thinking}
