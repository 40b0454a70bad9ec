"""Reading what the model wrote: its action, and its answer. A tag inside its reasoning is only a quotation."""

import re
from collections.abc import Sequence

_REASONING = re.compile(r"<think>.*?(?:</think>|\Z)|\A(?:(?!<think>).)*?</think>", re.DOTALL)  # a template may open it
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf)\s*\{([^{}]*)\}")
_SENTENCE_ENDS = "。．｡！？，；、।॥۔؟።։"  # `em` deletes only ASCII punctuation


def parse_action(text: str, tags: Sequence[str]) -> tuple[str, str]:
    """Returns the first closed block as (tag, content), or else ("invalid", ""). Without tags, any text will do."""
    if not tags:
        return "write", text.strip()
    said = text if "think" in tags else without_reasoning(text)
    if closing := re.search(f"</({'|'.join(tags)})>", said):
        start = said.rfind(opening := f"<{closing[1]}>", 0, closing.start())
        if start >= 0 and (content := text[start + len(opening) : closing.start()].strip()):
            return closing[1], content
    return "invalid", ""


def without_reasoning(text: str) -> str:
    """Returns `text` with spaces in place of its reasoning, so that every other character keeps its position."""
    return _REASONING.sub(lambda found: " " * len(found[0]), text) if "think>" in text else text


def until_stop(text: str, stops: Sequence[str]) -> str:
    """Returns `text` up to and with the first of `stops` outside its reasoning, as the engine would have ended it."""
    said = text if "</think>" in stops else without_reasoning(text)
    return text[: min((said.index(stop) + len(stop) for stop in stops if stop in said), default=None)]


def plain_answer(answer: str) -> str:
    """Takes off the forms that say nothing, but that the paper's scorer would count: a LaTeX box, a final "。"."""
    if boxes := list(_BOX.finditer(answer)):
        inside, depth = answer[boxes[-1].end() :], 1
        for brace in re.finditer("[{}]", inside):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                answer = _TEXT_COMMAND.sub(r"\1", inside[: brace.start()]).replace("\\ ", " ").strip() or answer
                break
    return answer.rstrip(_SENTENCE_ENDS).strip() or answer
