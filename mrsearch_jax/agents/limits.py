"""The limits on a rollout that both agents keep to."""


class Overflow(Exception):
    """The context is full. The rollout ends there, and its unfinished episodes earn nothing more."""


def max_calls(episodes: int, max_turns: int, separate_reflection: bool) -> int:
    return episodes * max_turns + (episodes - 1) * separate_reflection


def tokens_allowed(context: tuple[int, ...], context_tokens: int, turn_tokens: int) -> int:
    """The most that a call may write after `context`, from which nothing is ever cut."""
    if (room := context_tokens - len(context)) < 1:
        raise Overflow
    return min(turn_tokens, room)
