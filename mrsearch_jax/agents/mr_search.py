"""MR-Search: answer, reflect and search again, N times in one context, without being told what was right."""

from mrsearch_jax.agents.chat import Tokens
from mrsearch_jax.agents.play import Play
from mrsearch_jax.engine.requests import Agent
from mrsearch_jax.rewards import normalize_answer, plain_answer


def mr_search(play: Play) -> Agent[None]:
    """Plays one meta-episode."""
    chat = play.chat
    prompts = play.prompts
    settings = play.settings
    context = play.opening()
    always_kept = context  # the question and any remarks, which every kind of memory keeps
    while True:
        last_attempt = yield from attempt(play, context)
        episode = play.trajectory.episodes[-1]
        is_right = episode.answer is not None and episode.reward >= 1
        is_solved = settings.stop_on_success and is_right
        episode.turns[-1].solved = is_solved
        if play.episode == settings.episodes or is_solved or _answers_agree(play):
            return

        verdict = ""
        if settings.reveal_outcome:
            verdict = play.fill(prompts.right if is_right else prompts.wrong)
        remark: Tokens = ()
        if settings.separate_reflection:
            remark = chat.follow_up(verdict + play.fill(prompts.review))
            verdict = ""  # it has been given
            call = yield from play.generate(context + last_attempt + remark, ["remark"], reflection=True)
            remark += chat.written(call.ids)

        if settings.memory == "all":
            context += last_attempt
        elif settings.memory == "last":
            context = always_kept + last_attempt
        else:
            context = always_kept
        context += remark + chat.follow_up(verdict + play.fill(prompts.reflection))
        always_kept += remark


def attempt(play: Play, context: Tokens) -> Agent[Tokens]:
    """Plays and finishes one episode, using tools until the model answers. Returns what it added to the context."""
    added: Tokens = ()
    anchor = ""
    answer = None
    for _ in range(play.settings.max_turns):
        call = yield from play.generate(context + added)
        call.anchor = anchor
        added += play.chat.written(call.ids)
        if call.action == "answer":
            answer = plain_answer(call.argument, play.question.golden_answers)
            break
        added += yield from play.respond(call)
        if not call.invalid:
            anchor = call.observation or repr([hit.id for hit in call.hits])
    yield from play.finish(answer)
    return added


def _answers_agree(play: Play) -> bool:
    """Returns whether the last `settings.agreement` episodes all gave the same answer."""
    needed = play.settings.agreement
    if not needed:
        return False
    answers = [normalize_answer(episode.answer) for episode in play.trajectory.episodes[-needed:] if episode.answer]
    return len(answers) == needed and len(set(answers)) == 1
