"""Writes the manual's page of all the fields: python -m mrsearch_jax.config.manual > docs/config.md"""

import itertools
import json
import math

from mrsearch_jax.config.fields import SPECS, Config
from mrsearch_jax.schema import ROLLOUTS, Spec

_HEAD = """\
# Every config field

This page is written by `python -m mrsearch_jax.config.manual`. Set a field in a config's file, or as
`--config.NAME=VALUE`. Settings for your own code go under [`options`](extending.md).

| A field that affects | A resume may change it | A fork may | It names a sweep's run |
|---|---|---|---|
| model | no | no | yes, and its warm start |
| warm start | no | yes | yes, and its warm start |
| training | no | yes | yes |
| evaluation | yes, and earlier scores are kept apart | likewise | yes |
| curve | yes | yes | yes |
| speed, logging | yes | yes | no |

*Rollouts* stands for warm start, training and evaluation. A file counts by what it holds, so it may move.
[Python](python.md#what-compiles) says which changes compile.
A *part* is a name, an import path or [an object of your own](extending.md).
"""


def fields_page() -> str:
    lines = [_HEAD]
    for section, members in itertools.groupby(SPECS.items(), lambda pair: pair[0].rpartition(".")[0]):
        summary = str((Config()[section] if section else Config).__doc__).partition("\n")[0]
        lines += [f"## `{section}`" if section else "## The top level", "", summary, ""]
        lines += ["| Field | Default | Meaning | Affects |", "|---|---|---|---|"]
        lines += [*(_row(name.rpartition(".")[2], spec) for name, spec in members), ""]
    return "\n".join(lines)


def _row(name: str, spec: Spec) -> str:
    default = json.dumps("auto" if spec.default is None else spec.default)
    values = [f"`{value}`" for value in spec.parts or spec.choices if value] + ["a part"] * (spec.parts is not None)
    values += [spec.limits] if (spec.ge, spec.le) != (0, math.inf) else []
    affects = [str(each.name).lower().replace("_", " ") for each in spec.affects]
    if spec.affects == ROLLOUTS:
        affects = ["rollouts"]
    meaning = f"{spec.meaning} Values: {', '.join(values)}." if values else spec.meaning
    shown = f"`{default}`" if len(default) < 40 else "a text"
    return f"| `{name}` | {shown} | {meaning} | {', '.join(affects)} |"


if __name__ == "__main__":
    print(fields_page(), end="")
