"""Everything that the search agent is told. Each text is a config field, `prompts.NAME`."""

from dataclasses import dataclass

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.templates import check_placeholders
from mrsearch_jax.schema import ROLLOUTS, Section, field

# The placeholders that the prompts may have, and those that they must have.
_EVERYWHERE = ("question", "answer", "episode", "episodes", "tools")  # {answer} is the model's latest
_ONLY_IN = {
    "observation": ("passages",),
    "passage": ("rank", "id", "title", "text"),
    "page": ("id", "title", "page", "pages", "text"),
}
_REQUIRED = {"question": "{question}", "observation": "{passages}", "passage": "{text}", "page": "{text}"}

# With native calls, these replace the defaults that speak of tags.
_NATIVE = {
    "question": "Work out the answer to the question below, with the help of your tools. When you are sure, write the "
    "answer alone, in as few words as you can, like this: <answer>Marie Curie</answer>.\n\nQuestion: {question}",
    "reflection": "Look back over your attempt. Does the evidence really support that answer, and what did you leave "
    "unchecked? Fill any gap with your tools, and then answer once more between <answer> and </answer>.",
    "invalid": "That was neither a valid call of a tool nor an answer. An answer goes between <answer> and </answer>.",
    "observation": "{passages}",
}


@dataclass(frozen=True)
class Prompts(Section):
    """Everything that the search agent is told. docs/training.md lists the placeholders."""

    question: str = field(
        "Work out the answer to the question below, with the help of a search engine. "
        "Reason between <think> and </think> whenever you learn something. "
        "To look something up, write <search>your query</search>; the results then appear between "
        "<information> and </information>. When you are sure, write the answer alone, in as few words "
        "as you can, like this: <answer>Marie Curie</answer>.\n\nQuestion: {question}",
        "The first user message.",
        affects=ROLLOUTS,
    )
    reflection: str = field(
        "Look back over your attempt. Does the evidence really support that answer, and what did you leave unchecked? "
        "Think it through between <think> and </think>, fill any gap with <search>your query</search>, "
        "and then answer once more between <answer> and </answer>.",
        "The user message that begins each later episode.",
        affects=ROLLOUTS,
    )
    review: str = field(
        "Before you try again, go over that attempt: what did the searches settle, and what is still open? "
        "End with a short plan for the next attempt, between <remark> and </remark>.",
        "The user message that asks for a separate reflection.",
        affects=ROLLOUTS,
    )
    right: str = field(
        "That answer was right. ", "The verdict on a success, if outcomes are revealed.", affects=ROLLOUTS
    )
    wrong: str = field("That attempt did not find the right answer. ", "The verdict on a failure.", affects=ROLLOUTS)
    invalid: str = field(
        "\nThat was neither a search nor an answer. A query goes between <search> and </search>, "
        "and an answer between <answer> and </answer>.\n",
        "The reply to a call that does not parse.",
        affects=ROLLOUTS,
    )
    observation: str = field(
        "\n<information>\n{passages}</information>\n", "The wrapper of a tool's reply.", affects=ROLLOUTS
    )
    passage: str = field("[{rank}] {title}: {text}", "One passage of a search's reply.", affects=ROLLOUTS)
    page: str = field("{title} (page {page} of {pages})\n{text}", "A page from the `open` tool.", affects=ROLLOUTS)

    def suited_to(self, is_native: bool, can_open: bool) -> "Prompts":
        """Returns the prompts as an agent uses them. Only those that are at their defaults change."""
        defaults = dict(_NATIVE) if is_native else {}
        if can_open:
            defaults["passage"] = "[{id}] {title}: {text}"
        changes = {name: text for name, text in defaults.items() if self[name] == getattr(Prompts, name)}
        suited = self.with_values(changes)
        if can_open and "{id}" not in suited.passage:
            raise UserError("config.prompts.passage must contain {id}, which the model needs for the `open` tool")
        return suited

    def __post_init__(self) -> None:
        for name, placeholder in _REQUIRED.items():
            if placeholder not in getattr(self, name):
                raise UserError(f"config.prompts.{name} must contain {placeholder}")
        for name, template in vars(self).items():
            check_placeholders(f"config.prompts.{name}", template, self.placeholders(name))

    @staticmethod
    def placeholders(name: str) -> tuple[str, ...]:
        """Returns the placeholders that the prompt `name` may have."""
        return _EVERYWHERE + _ONLY_IN.get(name, ())
