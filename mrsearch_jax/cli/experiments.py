"""The commands that span several runs: table and compare."""

import argparse
import json
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

from mrsearch_jax.cli.runs import TRUST
from mrsearch_jax.errors import UserError


def register(commands: argparse._SubParsersAction) -> None:
    summary = "train and evaluate the rows of a paper's table, and print it beside the published one"
    parser = commands.add_parser("table", help=summary, description=summary, allow_abbrev=False)
    parser.epilog = "Finished runs are skipped and broken ones resumed. --config.NAME=VALUE sets a field in every run."
    parser.set_defaults(run=_table, overrides=[])
    parser.add_argument("name", choices=("table1", "table2", "table3", "lamer", "alfworld"))
    parser.add_argument("--scale", choices=("desk", "paper"), default="desk", help="a CPU's worth, or the paper's")
    parser.add_argument("--folder", required=True, help="for the runs and the table's files; local, or gs://")
    parser.add_argument("--search", help="an index folder or a server's URL; MR-Search's tables need it at paper scale")
    parser.add_argument("--seeds", help="comma-separated; by default 0,1,2 at desk scale and 0 at paper scale")
    parser.add_argument("--rows", default="", help="run only these variants, comma-separated")
    parser.add_argument("--jobs", type=int, default=1, help="processes at once, on a CPU")
    parser.add_argument("--dry-run", action="store_true", help="print every command, and run none")
    parser.add_argument("--tpu", help="with --dry-run: also price every row on this slice, such as v4-64")
    parser.add_argument(
        "--check", action="store_true", help="try each row's mesh, the folder and the retriever, and end"
    )

    summary = "the paired difference in held-out scores between two methods"
    parser = commands.add_parser("compare", help=summary, description=summary)
    parser.set_defaults(run=_compare)
    parser.usage = "%(prog)s [--json] FIRST SECOND\n       %(prog)s [--json] FIRST... --against SECOND..."
    parser.add_argument("folders", nargs="+", help="workdirs, checkpoints, or the --out folders of `mrsearch eval`")
    parser.add_argument("--against", nargs="+", metavar="SECOND", help="the second method's, one for each seed")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--trust", action="store_true", help=TRUST)


def _table(args: argparse.Namespace) -> None:
    from mrsearch_jax.config.loading import parse_flags
    from mrsearch_jax.experiments.jobs import Crash
    from mrsearch_jax.experiments.runner import commands, run_all
    from mrsearch_jax.experiments.tables import Table
    from mrsearch_jax.runtime.paths import as_path, write_atomically

    at_desk = args.scale == "desk"
    changes = dict(parse_flags(args.overrides)) | ({"search": args.search} if args.search else {})
    seeds = (args.seeds or changes.pop("seed", "0,1,2" if at_desk else "0")).split(",")
    if not all(seed.strip().isdecimal() for seed in seeds) or len(set(map(int, seeds))) < len(seeds):
        raise UserError(f"--seeds must be different whole numbers with commas between, not {','.join(seeds)!r}")
    if args.jobs < 1:
        raise UserError(f"--jobs must be at least 1, not {args.jobs}")
    table = Table(args.name, at_desk, list(map(int, seeds)), changes, list(filter(None, args.rows.split(","))))
    if table.searches and not (at_desk or "search" in changes):
        if not args.dry_run:
            raise UserError("at paper scale, name the retriever with --search=SPEC; see docs/search.md")
        print("# Add --search=SPEC to run these.")
    if args.dry_run:
        print(*commands(table.runs(), args.folder), sep="\n")
        if args.tpu:
            _price(table.runs(), args.tpu)
        else:
            print("# Add --tpu=SLICE for its hours.", file=sys.stderr)
        return
    if args.check:
        return _check(table.runs(), args.folder)
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it waits for a run to save
    try:
        texts = table.render(run_all(table.runs(), args.folder, jobs=args.jobs, verbose=True))
    except Crash as crash:
        print(f"mrsearch: error: {crash}", file=sys.stderr)
        sys.exit(3)  # launch/tpu.sh starts a job again after any status but 0, 1 and 2
    finally:
        signal.signal(signal.SIGTERM, handler)
    print(*texts.values(), sep="\n", end="")
    stem = f"{args.name}-{args.scale}"
    for suffix, text in texts.items():
        write_atomically(as_path(args.folder) / f"{stem}.{suffix}", text)
    print(f"Wrote {stem}.md, .csv and .tex in {args.folder}", file=sys.stderr)


def _price(runs: Sequence[Any], slice_name: str) -> None:
    """Prints comments, so that the output can still be run. Seeds cost alike, and the mesh is each config's own."""
    from mrsearch_jax.experiments.jobs import flags_of
    from mrsearch_jax.perf.price import price
    from mrsearch_jax.perf.slices import find_slice

    tpu, total = find_slice(slice_name), 0.0
    alike = Counter((run.config, *flags_of({**run.changes, "seed": 0})) for run in runs)
    for (name, *flags), seeds in alike.items():
        report = price(tpu, name, flags, search_seconds=0.05)
        total += seeds * report["priced_hours"]
        print(
            f"# {name}: {seeds} x {report['priced_hours']:.1f} hours; {report['priced_search']['assumption']}",
            flush=True,
        )
    print(f"# On {tpu.name} the table is priced at {total:.1f} hours, or {total * tpu.chips:,.0f} chip-hours.")


def _check(runs: Sequence[Any], folder: str) -> None:
    """One `mrsearch check`, in a process of its own, for each way in which the rows use the devices."""
    from mrsearch_jax.config import load_config
    from mrsearch_jax.experiments.jobs import flags_of

    configs = ((load_config(run.config, run.changes), run) for run in runs)
    # The model counts too, since the mesh is chosen to suit it.
    for run in {str((each.model, each.mesh, each.engine, each.dtype)): run for each, run in configs}.values():
        command = ["check", f"--config={run.config}", f"--workdir={folder}", *flags_of(run.changes), "--no-tuning"]
        if status := subprocess.run([sys.executable, "-m", "mrsearch_jax", *command]).returncode:
            sys.exit(status)


def _compare(args: argparse.Namespace) -> None:
    from mrsearch_jax.cli.display import print_comparison
    from mrsearch_jax.experiments.comparison import compare

    if not args.against and len(args.folders) != 2:
        raise UserError("name two folders, or one method's seeds and then the other's after --against")
    comparison = compare(*([args.folders, args.against] if args.against else args.folders), trust=args.trust)
    if args.json:
        print(json.dumps(comparison))
    else:
        print_comparison(comparison)
