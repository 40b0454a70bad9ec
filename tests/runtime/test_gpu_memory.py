"""The share of a GPU's memory that JAX is told to take."""

import os

import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from mrsearch_jax.runtime import environment

NAMES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


@pytest.mark.parametrize(("own", "share"), [({}, 0.9), *(({name: "0.4"}, 0.4) for name in NAMES)])
def test_a_users_own_share_wins_under_either_name(own, share, monkeypatch):
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name not in NAMES} | own)
    monkeypatch.setattr(environment, "has_gpu", lambda: True)
    environment.prepare_jax()
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == share
