"""GiGPO's advantages as docs/equations.md states them, one call at a time."""

import numpy as np


def slow_gigpo(group, gamma, credit):
    """`group` has a list for each rollout, of its calls as dicts. Returns the advantages, in the same form."""

    def actions(calls, episode):
        return [call for call in calls if call["episode"] == episode and not call["reflection"]]

    def value(calls, episode, turn):
        if not (rewards := [call["reward"] for call in actions(calls, episode)][turn:]):
            return 0
        wait = credit.step_gamma ** (len(rewards) - 1) if credit.returns == "code" else 1
        own = sum(credit.step_gamma**k * reward for k, reward in enumerate(rewards))
        return own + gamma * wait * value(calls, episode + 1, 0)

    rows = []
    for calls in group:
        for place, call in enumerate(calls):
            score = 0 if call["reflection"] else sum(each["reward"] for each in actions(calls, call["episode"]))
            turn = len(actions(calls[:place], call["episode"]))
            penalty = credit.invalid_penalty * call["invalid"]
            rows.append((score - penalty, value(calls, call["episode"], turn), call["anchor"]))

    def relative(x, among):
        spread = np.std(among, ddof=1) + 1e-6 if credit.normalize and len(among) > 1 else 1
        return (x - np.mean(among)) / spread

    advantages = iter(
        relative(score, [row[0] for row in rows])
        + credit.step_weight * relative(future, [row[1] for row in rows if row[2] == anchor])
        for score, future, anchor in rows
    )
    return [[next(advantages) for _ in calls] for calls in group]
