"""How a config field is declared. It states its meaning, its limits and what it affects, once, beside its default:

    gamma: float = field(1.0, "How much of a later episode's advantage ...", ge=0, le=1, affects=TRAINING)

Validation, flags, the checks on a resume or a fork, the names of a sweep's runs, `compare`, the model card and the
manual's table of fields are all derived from these declarations. config/fields.py has the whole config.
"""

import copy
import dataclasses
import enum
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from mrsearch_jax.errors import UserError


class Affects(enum.Flag):
    """The results that a change of a field can change. A field may affect several."""

    MODEL = enum.auto()  # the model that a run starts from; neither a resume nor a fork may change it
    WARM_START = enum.auto()  # the weights after the supervised warm start; a resume may not change it
    TRAINING = enum.auto()  # the weights after RL; a resume may not change it
    EVALUATION = enum.auto()  # the scores of given weights; a resume that changes it keeps earlier scores apart
    CURVE = enum.auto()  # a run's curve, but not its method; a resume may change it
    SPEED = enum.auto()  # time and memory, and results only by rounding
    LOGGING = enum.auto()  # what is stored and reported


MODEL, WARM_START, TRAINING, EVALUATION, CURVE, SPEED, LOGGING = Affects
WEIGHTS = MODEL | WARM_START | TRAINING
RESULTS = WEIGHTS | EVALUATION | CURVE
ROLLOUTS = WARM_START | TRAINING | EVALUATION  # what the agent sees and does, wherever it plays


@dataclass(frozen=True)
class Spec:
    """All that the schema knows of one field."""

    default: Any
    meaning: str
    affects: Affects
    ge: float = 0  # the limits of a number
    le: float = math.inf
    choices: tuple[Any, ...] = ()
    parts: tuple[str, ...] | None = None  # the built-in names, if the field also takes an import path or an object
    file: bool = False  # it may name a file or a folder, which counts by its content and so may move
    recorded: bool = False  # a run records what it holds, and a resume compares that in place of its name
    several: bool = False  # it takes a list, with commas between
    sensitive: bool = False  # it picks an address or a secret: it is never published, and needs trust when stored
    untried: bool = False  # away from its default, it takes a faster path, which `check` suspects first if a step fails
    traced: bool = False  # a whole number that shapes no array, and so is an argument of the step, as floats are
    off: float | None = None  # at this value a float is built into the step, and its work is left out of the step

    def check(self, name: str, value: Any) -> None:
        """Raises `UserError` if `value` is outside the field's limits. `name` is what the message calls the field."""
        if self.choices and value not in self.choices:
            raise UserError(f"{name} must be one of {', '.join(map(str, self.choices))}, not {value!r}")
        if isinstance(value, int | float) and not (self.ge <= value <= self.le and value != math.inf):
            raise UserError(f"{name} must be {self.limits}, not {value}")

    @property
    def limits(self) -> str:
        return f"at least {self.ge}" if self.le == math.inf else f"between {self.ge} and {self.le}"


def field(default: Any, meaning: str, *, affects: Affects, **more: Any) -> Any:
    """Declares a field of a `Section`. The further keywords are the attributes of `Spec`."""
    return dataclasses.field(default=default, metadata={"spec": Spec(default, meaning, affects, **more)})


class Section(Mapping[str, Any]):
    """The base of the config's frozen dataclasses. Their members can be read by name too, as a `ConfigDict`'s can."""

    @classmethod
    def specs(cls, prefix: str = "") -> Iterator[tuple[str, Spec]]:
        """Yields the dotted name and the declaration of every field, those of inner sections included."""
        for member in dataclasses.fields(cls):  # type: ignore[arg-type]
            if "spec" in member.metadata:
                yield prefix + member.name, member.metadata["spec"]
            elif _is_section(member.type):
                yield from member.type.specs(f"{prefix}{member.name}.")  # type: ignore[union-attr]

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Builds the section, and those inside it, from nested dicts."""
        kinds: dict[str, Any] = {member.name: member.type for member in dataclasses.fields(cls)}  # type: ignore[arg-type]
        return cls(**{k: kinds[k].from_dict(v) if _is_section(kinds[k]) else v for k, v in values.items()})

    def to_dict(self) -> dict[str, Any]:
        """Returns nested dicts."""
        return {k: v.to_dict() if isinstance(v, Section) else v for k, v in vars(self).items()}

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy with other values under these dotted names. They are not checked, and so may be tracers."""
        other = copy.copy(self)
        for name, value in values.items():
            first, _, rest = name.partition(".")
            vars(other)[first] = other[first].with_values({rest: value}) if rest else value
        return other

    def __getitem__(self, name: str) -> Any:
        first, _, rest = name.partition(".")
        return vars(self)[first][rest] if rest else vars(self)[first]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section)
