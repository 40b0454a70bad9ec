"""What a person sees: turns, curves and tables."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.runtime.paths import as_path
from mrsearch_jax.runtime.progress import note, plain
from mrsearch_jax.workdir.curve import is_game
from mrsearch_jax.workdir.scores import breakdown, episode_scores


def turn_printer() -> Callable[[int, Call], None]:
    """Returns a function that prints a call, after a heading if it is the first of its episode."""
    console = Console(soft_wrap=True)
    started = set()

    def show(episode: int, turn: Call) -> None:
        if episode not in started:
            started.add(episode)
            console.print(
                f"Episode {episode + 1}" + (", after reflecting" if episode else ""), style="bold", highlight=False
            )
        style = {"answer": "green", "invalid": "red", "reflect": "yellow"}.get(turn.action, "cyan")
        console.print(plain(f"  {turn.text.strip()}", style))
        for _, observation, hits in turn.split_replies():
            if observation:
                console.print(plain(textwrap.indent(observation[:1000], " " * 6), "dim"))
            for hit in hits:
                text = " ".join(f"{hit.title}: {hit.text}".split())
                console.print(plain(f"      {text[:160]}{'...' if len(text) > 160 else ''}", "dim"))

    return show


def print_answer(trajectory: Trajectory) -> None:
    if trajectory.is_game:
        Console().print("Won." if any(episode.success for episode in trajectory.episodes) else "Lost.", style="bold")
        return
    gold = ", ".join(trajectory.question.golden_answers)
    notes = (f" (gold: {gold})" if gold else "") + (" (the context overflowed)" if trajectory.overflowed else "")
    Console(soft_wrap=True).print(plain(f"Answer: {trajectory.answer or 'none given'}{notes}", "bold"))


def print_trajectory(trajectory: Trajectory) -> None:
    label = "Task:\n" if trajectory.is_game else "Question: "
    Console(soft_wrap=True).print(plain(f"\n{label}{trajectory.question.question}", "bold"))
    show = turn_printer()
    for index, episode in enumerate(trajectory.episodes):
        for turn in episode.turns:
            show(index, turn)
    print_answer(trajectory)


def print_results(results: Mapping[str, Any]) -> None:
    datasets = results["datasets"]
    columns = _columns({name for scores in datasets.values() for name in scores})
    table = Table("data set", *columns.values(), box=None)
    rows = [*datasets.items(), *[("mean", results["mean"])] * (len(datasets) > 1), *breakdown(results).items()]
    for name, scores in rows:
        table.add_row(plain(name), *(_figure(key, scores[key]) if key in scores else "" for key in columns))
    Console().print(table)
    for name, scores in datasets.items():
        if scores["overflow_share"]:
            note(f"{name}: {scores['overflow_share']:.1%} of the rollouts ran out of config.context_tokens")
        if "gold_count" in scores:
            note(f"{name}: EM and F1 cover the {scores['gold_count']} questions that have a gold answer")
        if "left_out" in scores:
            note(f"{name}: the scores leave out {scores['left_out']} questions on which a tool failed")


def _columns(scores: set[str]) -> dict[str, str]:
    """Returns the heading of each score to show, among those that an evaluation has."""
    columns = {"count": "count", "left_out": "left out"}
    if "pass_at" in scores:
        columns |= {"em": "solved %", "em_interval": "95% interval", "pass_at": "pass@1, 2, ... %"}
    else:
        columns |= {"em": "EM %", "em_interval": "95% interval", "f1": "F1 %", "em_by_episode": "EM % by episode"}
    columns["majority_em"] = "majority EM %"
    reward, heading = ("judge", "judge %") if "judge" in scores else ("reward", "reward")
    columns[reward] = heading
    if "em" not in scores:
        columns |= {f"{reward}_interval": "95% interval", "reward_by_episode": "reward by episode"}
    return {name: heading for name, heading in columns.items() if name in scores}


def _figure(name: str, value: Any) -> str:
    if name in ("count", "left_out"):
        return str(value)
    return _decimals(value) if name.startswith("reward") else _percent(value)


def print_comparison(comparison: Mapping[str, Any]) -> None:
    columns = {"difference": "difference", "interval": "95% interval"}
    scores = {"EM %": comparison, "F1 %": comparison.get("f1", {}), "reward": comparison.get("reward", {})}
    for score, figures in scores.items():
        if "mean" not in figures:
            continue
        if "seed_interval" in figures["mean"]:
            columns |= {"interval": "95%, questions", "seed_interval": "95%, seeds"}
        show = _decimals if score == "reward" else _percent
        table = Table("data set", "count", f"first {score}", f"second {score}", *columns.values(), box=None)
        for name, row in [*figures["datasets"].items(), ("mean", figures["mean"])]:
            table.add_row(plain(name), str(row["count"]), *(show(row[key]) for key in ("first", "second", *columns)))
        Console().print(table)
    Console(soft_wrap=True).print(
        plain(f"Settings that differ: {', '.join(comparison['different_settings']) or 'none'}")
    )


def _percent(shares: float | list[float]) -> str:
    return "  ".join(f"{100 * share:.1f}" for share in (shares if isinstance(shares, list) else [shares]))


def _decimals(values: float | list[float]) -> str:
    return "  ".join(f"{value:.3f}" for value in (values if isinstance(values, list) else [values]))


def print_curve(rows: Sequence[Mapping[str, float]]) -> None:
    """Prints the held-out exact match at each evaluation, or without gold answers the reward."""
    if any("eval/em" in row for row in rows):
        metric = "eval/em"
        heading = "held-out solved %" if is_game(rows) else "held-out EM %"
    else:
        metric = "eval/reward"
        heading = "held-out reward"
    scores = {row["step"]: row[metric] for row in rows if row.get(metric) is not None}
    highest = max([1, *scores.values()])
    table = Table("step", heading, "", box=None)
    for step, score in scores.items():
        table.add_row(str(step), _figure(metric.removeprefix("eval/"), score), "#" * round(40 * score / highest))
    if table.row_count:
        Console().print(table)


def print_conclusion(workdir: str, rows: Sequence[Mapping[str, float]], evaluated: Sequence[Trajectory]) -> None:
    """Prints the curve, and the first held-out trajectory whose last episode gained most over its first."""

    def gain(trajectory: Trajectory) -> float:
        if not trajectory.has_gold:
            return trajectory.episodes[-1].reward - trajectory.episodes[0].reward
        first, last = (episode_scores(trajectory, trajectory.episodes[n])[0] for n in (0, -1))
        return last - first

    print_curve(rows)
    if evaluated:
        print_trajectory(max(evaluated, key=gain))
    note(f"\nThe run is in {as_path(workdir)}, with its learning curve in curve.png.")
