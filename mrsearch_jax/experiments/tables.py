"""The papers' tables: the runs behind each, and our figures beside the published ones."""

import tomllib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mrsearch_jax.config import load_config
from mrsearch_jax.config.variants import apply_variant
from mrsearch_jax.errors import UserError
from mrsearch_jax.experiments.formats import Cell, as_csv, as_latex, as_markdown, pivot
from mrsearch_jax.experiments.naming import changes
from mrsearch_jax.experiments.results import Fields, Result, Run
from mrsearch_jax.workdir.formats import read_results

_TABLES = tomllib.loads(Path(__file__).with_name("published.toml").read_text())
_BENCHMARKS = {name.lower(): name for name in _TABLES["table3"]["columns"]} | {"2wikimultihopqa": "2Wiki"}
_OTHER_RETRIEVER = "The paper used exact search with E5, so these figures do not compare with the paper's. "


@dataclass(frozen=True)
class Table:
    name: str
    at_desk: bool
    seeds: Sequence[int]
    changes: Fields
    variants: Sequence[str] = ()  # only these rows are run; empty means all

    @property
    def searches(self) -> bool:
        return self.name not in ("lamer", "alfworld")

    def runs(self) -> list[Run]:
        if self.at_desk and "desk" not in _TABLES[self.name]:
            raise UserError(f"the table {self.name} has no desk scale: add --scale=paper")
        known = [row["variant"] for block in _TABLES[self.name]["blocks"] for row in block["rows"] if "variant" in row]
        if unknown := set(self.variants) - set(known):
            raise UserError(f"{self.name} has no row {min(unknown)!r}; it has: {', '.join(dict.fromkeys(known))}")
        return [run for *_, runs in self._rows() for run in runs]

    def render(self, results: Sequence[Result]) -> dict[str, str]:
        """Returns the table's text by file suffix. It takes the results of `runs`, in their order."""
        cells = self._cells(iter(results))
        if self.at_desk:  # the tasks differ, so the two sources must not share a column
            ours = {cell.column for cell in cells if cell.source == "ours"}
            cells = [cell for cell in cells if cell.source == "ours" or cell.column in {"Avg", *ours}]
            grid = pivot(cells, ["Method"], _desk_row, _desk_column)
        else:
            grid = pivot(
                cells, ["Model", "Method", "Source"], lambda c: (c.model, c.method, c.source), lambda c: c.column
            )
        kinds = sorted({read_results(result.evaluation)["settings"]["retrieval"] for result in results} - {"none"})
        caption = (
            f"{_TABLES[self.name]['title']}, in percent. "
            f"Ours: {'desk' if self.at_desk else 'paper'} scale, seeds {', '.join(map(str, self.seeds))}"
            f"{' (mean ± standard deviation)' * (len(self.seeds) > 1)}"
            f"{', retrieval ' * bool(kinds)}{', '.join(kinds)}. "
            f"{_OTHER_RETRIEVER * (not self.at_desk and self.searches and kinds != ['dense-exact'])}"
            "Published figures are the paper's; quoted rows are not run here."
        )
        return {"md": as_markdown(grid, caption), "csv": as_csv(cells), "tex": as_latex(grid, caption)}

    def _rows(self) -> Iterator[tuple[str, dict[str, Any], list[Run]]]:
        table = _TABLES[self.name]
        for block in table["blocks"]:
            configs = block["configs"] if not self.at_desk else [table["desk"]] * (block is table["blocks"][0])
            for row in block["rows"]:
                wanted = "variant" in row and row["variant"] in (self.variants or [row["variant"]])
                pairs = [(config, seed) for config in configs for seed in self.seeds] * wanted
                yield block["model"], row, [self._run(config, row, seed) for config, seed in pairs]

    def _run(self, base: str, row: dict[str, Any], seed: int) -> Run:
        """Returns a row's run. The table's changes come before its variant, so they never undo what defines it."""
        name = f"{base}:{row['variant']}"
        config = load_config(base, [f"--config.{k}={v}" for k, v in self.changes.items()])
        apply_variant(config, row["variant"])
        config.steps *= not row.get("untrained")
        if not self.at_desk and "model" not in self.changes:  # some untrained rows were published for other weights
            config.model = row.get("weights", config.model)
        return Run(name, changes(config, load_config(name)) | {"seed": seed})

    def _cells(self, results: Iterator[Result]) -> list[Cell]:
        cells = []
        for model, row, runs in self._rows():
            by_seed = defaultdict(list)
            for result in (next(results) for _ in runs):
                for column, share in _figures(result).items():
                    by_seed[column].append(100 * share)
            ours = "desk" if self.at_desk else model
            cells += [Cell(ours, row["method"], "ours", column, values) for column, values in by_seed.items()]
            source = "published" if "variant" in row else "quoted"
            published = zip(_TABLES[self.name]["columns"], row.get("published", ()), strict=False)
            cells += [Cell(model, row["method"], source, column, [value]) for column, value in published]
        return cells


def _figures(result: Result) -> dict[str, float]:
    first = next(iter(result.datasets.values()))
    if result.run.config.partition(":")[0] == "alfworld":
        return {kind: scores["pass_at"][-1] for kind, scores in result.datasets.items()}
    if "pass_at" in first:  # any further data sets are harder settings
        game = result.run.config.partition(":")[0].removesuffix("_desk")
        return {f"{game}@{k}": share for k, share in enumerate(first["pass_at"], 1)}
    figures = {_BENCHMARKS.get(name, name): scores["em"] for name, scores in result.datasets.items() if "em" in scores}
    return figures | ({"Avg": result.score()} if len(figures) > 1 else {})


def _desk_row(cell: Cell) -> tuple[str, ...]:
    return (cell.method + " (quoted)" * (cell.source == "quoted"),)


def _desk_column(cell: Cell) -> str:
    return f"Ours, {cell.column}" if cell.source == "ours" else f"Published, {cell.model} {cell.column}"
