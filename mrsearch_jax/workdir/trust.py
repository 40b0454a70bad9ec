"""A stored config is data. It may pick code, secrets or addresses only if this user made the run, or trusts it."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from mrsearch_jax.config.fields import SPECS, listed
from mrsearch_jax.config.loading import Overrides
from mrsearch_jax.config.saving import from_json, is_code
from mrsearch_jax.endpoints.options import is_hosted
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.signing import is_signed


def check_trusted(run: Mapping[str, Any], overrides: Overrides, place: object) -> None:
    """Raises `UserError` if `run`, a run.json, is somebody else's and asks for what `overrides` leave to it."""
    if is_signed(run["config"], run.get("signature")):
        return
    named = {name.removeprefix("--config.").partition("=")[0] for name in overrides}
    config = from_json(run["config"], overrides)
    asked = [
        f"\n  {name} = {config[name]!r:.200}" for name in SPECS if name not in named and _needs_trust(config, name)
    ]
    if asked:
        raise UserError(
            f"{place} does not carry your signature, and its config picks code to run, secrets to read or addresses "
            f"to contact:{''.join(asked)}\nIf you trust it, add --trust (in Python, trust=True). Or set those fields."
        )


def _needs_trust(config: ConfigDict, name: str) -> bool:
    spec, value = SPECS[name], config[name]
    if value == spec.default:
        return False
    if spec.sensitive or any(is_code(name, item) for item in (listed(value) if spec.several else [value])):
        return True
    return "://" in value if name == "search" else spec.file and is_hosted(value)
