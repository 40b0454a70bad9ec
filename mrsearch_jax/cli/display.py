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
    console, started = Console(soft_wrap=True), set()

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
    first = next(iter(datasets.values()))
    columns = {"em": "EM %", "em_interval": "95% interval", "f1": "F1 %", "em_by_episode": "EM % by episode"}
    if "pass_at" in first:
        columns = {"em": "solved %", "em_interval": "95% interval", "pass_at": "pass@1, 2, ... %"}
    columns |= {"majority_em": "majority EM %"} if "majority_em" in first else {}
    columns |= {"judge": "judge %"} if "judge" in first else {}
    own_reward = "reward" in first and "judge" not in first
    table = Table("data set", "count", *columns.values(), *["reward"] * own_reward, box=None)
    for name, scores in [
        *datasets.items(),
        *[("mean", results["mean"])] * (len(datasets) > 1),
        *breakdown(results).items(),
    ]:
        figures = [_percent(scores[key]) if key in scores else "" for key in columns]
        figures += [f"{scores['reward']:.3f}"] if own_reward else []
        table.add_row(plain(name), str(scores["count"]), *figures)
    Console().print(table)
    for name, scores in datasets.items():
        if scores["overflow_share"]:
            note(f"{name}: {scores['overflow_share']:.1%} of the rollouts ran out of config.context_tokens")


def print_comparison(comparison: Mapping[str, Any]) -> None:
    columns = {"difference": "difference", "interval": "95% interval"}
    if "seed_interval" in comparison["mean"]:
        columns |= {"interval": "95%, questions", "seed_interval": "95%, seeds"}
    for score, figures in (("EM", comparison), ("F1", comparison["f1"])):
        table = Table("data set", "count", f"first {score} %", f"second {score} %", *columns.values(), box=None)
        for name, row in [*figures["datasets"].items(), ("mean", figures["mean"])]:
            table.add_row(
                plain(name), str(row["count"]), *(_percent(row[key]) for key in ("first", "second", *columns))
            )
        Console().print(table)
    Console(soft_wrap=True).print(
        plain(f"Settings that differ: {', '.join(comparison['different_settings']) or 'none'}")
    )


def _percent(shares: float | list[float]) -> str:
    return "  ".join(f"{100 * share:.1f}" for share in (shares if isinstance(shares, list) else [shares]))


def print_curve(rows: Sequence[Mapping[str, float]]) -> None:
    table = Table("step", "held-out solved %" if is_game(rows) else "held-out EM %", "", box=None)
    for row in rows:
        if "eval/em" in row:
            table.add_row(str(row["step"]), f"{100 * row['eval/em']:.1f}", "#" * round(40 * row["eval/em"]))
    if table.row_count:
        Console().print(table)


def print_conclusion(workdir: str, rows: Sequence[Mapping[str, float]], evaluated: Sequence[Trajectory]) -> None:
    """The curve, and the first held-out trajectory whose last episode gained most over its first."""

    def gain(trajectory: Trajectory) -> float:
        first, last = (episode_scores(trajectory, trajectory.episodes[n])[0] for n in (0, -1))
        return last - first

    print_curve(rows)
    if evaluated:
        print_trajectory(max(evaluated, key=gain))
    note(f"\nThe run is in {as_path(workdir)}, with its learning curve in curve.png.")
