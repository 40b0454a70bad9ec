"""An agent that carries a summary from one episode to the next, in place of the transcript."""

from mrsearch_jax import attempt, declare, load_config


@declare(tags=["summary"])
def agent(play):
    chat, opening = play.chat, play.opening()
    context = opening
    while True:
        context += yield from attempt(play, context)  # it plays one episode, and has it scored
        if play.episode == play.settings.episodes:
            return
        # The summary is the first call of the next episode, so it earns that episode's advantage.
        call = yield from play.generate(context + chat.follow_up(play.fill(play.options.summarise)), ["summary"])
        call.signals["summary_tokens"] = call.tokens
        context = opening + chat.written(call.ids) + chat.follow_up(play.fill(play.prompts.reflection))


def get_config():
    config = load_config("demo")
    config.agent.name = agent
    config.options.summarise = "="  # for a real model: "Sum up what you found, between <summary> and </summary>."
    return config
