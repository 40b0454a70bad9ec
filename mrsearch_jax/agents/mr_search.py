"""MR-Search: answer, reflect and search again, N times in one context, without being told what was right."""

from mrsearch_jax.agents.chat import Tokens
from mrsearch_jax.agents.play import Play
from mrsearch_jax.engine.requests import Agent
from mrsearch_jax.rewards import normalize_answer


def mr_search(play: Play) -> Agent[None]:
    """One meta-episode."""
    chat, prompts, settings = play.chat, play.prompts, play.settings
    context = lasting = play.opening()  # `lasting` outlives the attempts: the prompt, and any remarks
    while True:
        added = yield from attempt(play, context)
        last = play.trajectory.episodes[-1]
        right = last.answer is not None and last.reward >= 1
        last.turns[-1].solved = settings.stop_on_success and right
        if play.episode == settings.episodes or last.turns[-1].solved or _answers_agree(play):
            return
        verdict, remark = "", tuple[int, ...]()
        if settings.reveal_outcome:
            verdict = play.fill(prompts.right if right else prompts.wrong)
        if settings.separate_reflection:
            remark, verdict = chat.follow_up(verdict + play.fill(prompts.review)), ""
            call = yield from play.generate(context + added + remark, ["remark"], reflection=True)
            remark += chat.written(call.ids)
        seen = {"all": context + added, "last": lasting + added, "none": lasting}[settings.memory]
        context = seen + remark + chat.follow_up(verdict + play.fill(prompts.reflection))
        lasting += remark


def attempt(play: Play, context: Tokens) -> Agent[Tokens]:
    """Plays and finishes one episode, using tools until the model answers. Returns what it added to the context."""
    start, anchor, answer = len(context), "", None
    for _ in range(play.settings.max_turns):
        call = yield from play.generate(context)
        call.anchor = anchor
        context += play.chat.written(call.ids)
        if call.action == "answer":
            answer = call.argument
            break
        if call.action in play.tools:
            context += yield from play.use(call.action, call.argument)
            anchor = call.observation or repr([hit.id for hit in call.hits])
        else:
            call.action = "invalid"
            context += play.chat.encode(play.fill(play.prompts.invalid))
    yield from play.finish(answer)
    return context[start:]


def _answers_agree(play: Play) -> bool:
    needed = play.settings.agreement
    answers = [normalize_answer(episode.answer) for episode in play.trajectory.episodes[-needed:] if episode.answer]
    return 0 < needed == len(answers) and len(set(answers)) == 1
