"""`mrsearch report`: one HTML page about runs and evaluations."""

import argparse


def register(commands: argparse._SubParsersAction) -> None:
    summary = "write one HTML page with the curves, scores and trajectories of runs"
    parser = commands.add_parser("report", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("folders", nargs="+", metavar="WORKDIR", help="a run's workdir, or the --out folder of an eval")
    parser.add_argument("--out", default="report.html", metavar="FILE", help="the page (default: %(default)s)")
    parser.set_defaults(run=_report)


def _report(args: argparse.Namespace) -> None:
    from mrsearch_jax.report import write_report

    write_report(args.folders, args.out)
    print(f"Wrote {args.out}")
