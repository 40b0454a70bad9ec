"""An agent that sums up what it has found whenever its context is about to fill, and goes on from that summary.

In the demo's world, a question needs up to three searches, and the context here has no room for that many results.
"""

import re

from mrsearch_jax import declare, load_config


@declare(tags=["summary"])
def agent(play):
    chat = play.chat
    settings = play.settings
    opening = play.opening()
    context = opening
    for episode in range(settings.episodes):
        if episode:
            context += chat.follow_up(play.fill(play.prompts.reflection))
        ask_for_summary = chat.follow_up(play.fill(play.options.summarise))
        # After one more action and its reply, there must still be room to ask for a summary and to write it.
        reserve = 2 * settings.turn_tokens + settings.observation_tokens + len(ask_for_summary)
        answer = None
        has_news = episode > 0  # the context holds more than the question and a summary
        for _ in range(settings.max_turns):  # a summary takes one of the turns
            if has_news and len(context) + reserve > settings.context_tokens:
                # The summary is a call like any other, so it is trained with its episode's advantage.
                call = yield from play.generate(context + ask_for_summary, ["summary"])
                call.signals["tokens_before_summary"] = len(context)
                context = opening + chat.written(call.ids) + chat.follow_up(play.fill(play.options.resume))
                has_news = False
                continue
            call = yield from play.generate(context)
            context += chat.written(call.ids)
            if call.action == "answer":
                answer = call.argument
                break
            context += yield from play.respond(call)
            has_news = True
        yield from play.finish(answer)


def teacher(play, tags, rng):
    """Its summary is what is left of the question. It often answers too soon, so that RL has something to mend."""
    person, *relations = play.question.question.removeprefix("Who is ").removesuffix("?").split("'s ")
    passages = " ".join(hit.text for call in play.trajectory.turns() for hit in call.hits)
    while relations and (fact := re.search(rf"The {relations[0]} of {person} is (\w+)", passages)):
        person = fact[1]
        relations = relations[1:]
    if "summary" in tags:
        return f"<summary> {' '.join([person, *relations])}</summary>"
    if relations and (not passages or rng.random() < 0.4):
        return f"<search> {person} {relations[0]}</search>"
    return f"<answer> {person}</answer>"


def get_config():
    config = load_config("demo", {"episodes": 1, "context_tokens": 72, "steps": 20})
    config.agent.update(name=agent, max_turns=7, observation_tokens=20)
    config.warm_start.teacher = teacher
    config.options.summarise = "="  # for a real model: "Sum up what you found, between <summary> and </summary>."
    config.options.resume = "?"  # and: "Go on from your summary."
    return config
