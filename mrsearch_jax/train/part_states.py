"""The state of parts that learn, such as a reward that counts. It is stored with each checkpoint, as JSON.

Such a part has the methods `state_dict()` and `load_state_dict(state)`. Each host has its own.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime import multihost
from mrsearch_jax.runtime.user_code import users_code

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set}


def state_owner(part: Any) -> Any:
    """Returns the object that holds the part's state: itself, a tool's function, or a method's object. Else None."""
    function = getattr(part, "function", part)
    candidates = (part, function, getattr(function, "__self__", None))
    methods = ("state_dict", "load_state_dict")
    owners = (each for each in candidates if not isinstance(each, type) and all(hasattr(each, m) for m in methods))
    return next(owners, None)


class PartStates:
    def __init__(self, values: Mapping[str, list[Any]]) -> None:
        """`values` are the user's parts, by field."""
        self._owners = {
            f"{field} ({type(owner).__name__} {number})": owner
            for field, parts in values.items()
            for number, part in enumerate(parts, 1)
            if not field.startswith("options.") and (owner := state_owner(part)) is not None
        }

    def read(self) -> dict[str, Any]:
        """Returns a copy of this host's states, which JSON can hold."""
        states = {}
        for name, owner in self._owners.items():
            with users_code(f"state_dict of config.{name}"):
                states[name] = _encode(owner.state_dict(), name)
        return states

    def load(self, states: Mapping[str, Any]) -> None:
        for name in states.keys() & self._owners.keys():
            with users_code(f"load_state_dict of config.{name}"):
                self._owners[name].load_state_dict(_decode(states[name]))

    def dumps(self) -> str:
        """Returns the states of all hosts, or "" if no part has any."""
        return json.dumps(multihost.gather(self.read())) if self._owners else ""

    def loads(self, text: str) -> None:
        """Takes what `dumps` gave. If there are more hosts now, the further ones share those states in turn."""
        if text:
            by_host = json.loads(text)
            self.load(by_host[multihost.host_number() % len(by_host)])


def _encode(value: Any, name: str) -> Any:
    """Tags each container with its type. JSON alone would turn a tuple into a list, and a number as a key into text."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": [value.dtype.name, value.shape, value.ravel().tolist()]}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(key, name), _encode(item, name)] for key, item in value.items()]}
    for tag, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {tag: [_encode(item, name) for item in value]}  # type: ignore[attr-defined]
    raise UserError(
        f"the state_dict of config.{name} may hold numbers, text, dicts, lists, tuples, sets and NumPy arrays of "
        f"numbers, not {value!r:.100}"
    )


def _decode(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    ((tag, contents),) = stored.items()
    if tag == "array":
        dtype, shape, numbers = contents
        return np.array(numbers, dtype).reshape(shape)
    if tag == "dict":
        return {_decode(key): _decode(item) for key, item in contents}
    return _COLLECTIONS[tag](map(_decode, contents))
