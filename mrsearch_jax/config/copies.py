"""Fresh copies of a config's parts, so that what one run counts or caches does not reach another."""

import contextlib
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from mrsearch_jax.config import pickling, resolver
from mrsearch_jax.config.fields import SPECS, Config, listed
from mrsearch_jax.config.saving import is_code
from mrsearch_jax.errors import UserError


@dataclass(frozen=True)
class Copies:
    """Some fields of a config, as they were when this was made."""

    pickled: bytes = pickle.dumps(({}, []))

    @classmethod
    def of(cls, config: Config, fields: Iterable[str]) -> Self:
        """Raises `UserError` if a part cannot be pickled."""
        values = {}
        names = []  # of the parts, which a copy has no import path to show
        for field in fields:
            if field not in SPECS:
                values[field] = config.options[field.removeprefix("options.")]
                continue
            specs = listed(config[field]) if SPECS[field].several else [config[field]]
            parts = [resolver.resolve(field, spec, {}).value if is_code(field, spec) else spec for spec in specs]
            values[field] = parts if SPECS[field].several else parts[0]
            names += [(part, resolver.saved_name(spec)) for part, spec in zip(parts, specs, strict=True)]
        try:
            return cls(pickling.snapshot((values, names))) if values else cls()
        except Exception as error:  # an object's own pickling can fail in any way
            raise UserError(f"cannot copy config.{' and config.'.join(values)}: {error}") from error

    @contextlib.contextmanager
    def loaded(self) -> Iterator[dict[str, Any]]:
        """Yields changes that put new copies into a config. A run that opens within this saves their usual names."""
        values, names = pickle.loads(self.pickled)
        with resolver.named(names):
            yield values
