"""The `plan` command."""

import argparse
import dataclasses
import json
import math
import sys
from typing import Any

from mrsearch_jax.errors import UserError

_SUMMARY = "price the training step on a TPU slice or a GPU machine, without having one, and report whether it fits"
_LENGTHS = {"prompt": "a prompt", "turn": "a turn", "passages": "what one search returns"}
_EPILOG = """\
Any config field is set as --config.NAME=VALUE. The exit status is 0 whether or not the step fits.

keys of --json:
  fits                    the verdict; without the compiler, null unless arithmetic rules it out
  peak_bytes_per_chip     the peak of memory
  hbm_bytes_per_chip      what a run may use
  source                  compiler, or arithmetic if the peak is a lower bound
  tpu, dtype, mesh, slots, cache_tokens, micro_batch_tokens, remat, compile_seconds
                          what was planned; sizes are per data shard
  compiler_bytes          the parts of the peak: state, temporaries and program
  estimated_bytes         the largest arrays, by arithmetic: always there, while sampling and while updating
  flags                   what --fit chose
  suggestion              if it does not fit: the same keys for settings or a slice that do, or null
  priced_seconds          sample, update and step; null, with a warning, if the step cannot be priced
  priced_seconds_by_part  the first two, by kind of work
  priced_range            the likely least and most of a step's seconds and of a run's hours
  priced_lengths          the lengths that were assumed
  priced_hours, priced_chip_hours, priced_hours_by_part
                          the whole run: its steps, evaluations and checkpoints, and a final evaluation,
                          without compiling, downloads and preemptions
  priced_search           the retriever's rate, and the assumption behind it"""


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("plan", help=_SUMMARY, description=_SUMMARY, allow_abbrev=False)
    parser.epilog = _EPILOG
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--config", required=True, help="a shipped config's name or a file; :VARIANT may follow")
    parser.add_argument(
        "--tpu",
        "--gpu",
        dest="machine",
        required=True,
        help="v4-8 to v4-512, v5p-8 to v5p-512, v5e-1 to v5e-256 (or v5litepod-N), or v6e-1 to v6e-256; or t4, l4, "
        "a100 (80 GB), a100-40gb, h100, h200 or b200, after which a count of 2, 4 or 8 may follow, as in a100-4",
    )
    parser.add_argument("--fit", action="store_true", help="print flags for a mesh, slots and rows that fit")
    parser.add_argument(
        "--quick", action="store_true", help="optimise less than a run does: sooner, but the peak can be 50%% higher"
    )
    parser.add_argument("--no-compile", action="store_true", help="give only the price, and memory by arithmetic")
    for name, meaning in _LENGTHS.items():
        help_text = f"the mean length that the price assumes for {meaning}"
        parser.add_argument(f"--{name.removesuffix('s')}-tokens", dest=name, type=int, metavar="N", help=help_text)
    parser.add_argument(
        "--search-seconds", type=float, default=0.05, metavar="0.05", help="what the price assumes that a search takes"
    )
    parser.add_argument(
        "--search-rate",
        type=float,
        metavar="QUERIES_PER_SECOND",
        help="what the retriever can answer; by default, derived from it",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=_plan, overrides=[])


def _check_flags(args: argparse.Namespace) -> None:
    if not 0 <= args.search_seconds <= 60:
        raise UserError(f"--search-seconds must be between 0 and 60, not {args.search_seconds}")
    if args.search_rate is not None and not 1 <= args.search_rate < math.inf:
        raise UserError(f"--search-rate must be at least 1 query a second, not {args.search_rate}")
    for name in _LENGTHS:
        if (tokens := getattr(args, name)) is not None and not 1 <= tokens <= 10**6:
            raise UserError(f"--{name.removesuffix('s')}-tokens must be between 1 and 1,000,000, not {tokens}")
    if args.fit and args.no_compile:
        raise UserError("--fit needs the compiler, so it cannot go with --no-compile")


def _plan(args: argparse.Namespace) -> None:
    _check_flags(args)
    import jax

    jax.config.update("jax_platforms", "cpu")  # so that it opens no chip, even on a machine that has some
    from mrsearch_jax.config import load_config
    from mrsearch_jax.config.checks import check_trainable
    from mrsearch_jax.config.loading import changed
    from mrsearch_jax.perf import plan, price
    from mrsearch_jax.perf.gpu_compiler import NoCompiler
    from mrsearch_jax.perf.slices import find_slice
    from mrsearch_jax.sizing.memory import Lengths

    config = changed(load_config(args.config, args.overrides))
    machine = find_slice(args.machine)
    check_trainable(changed(config, {"data": {"train": "not read"}}))
    architecture = plan.architecture_of(config)
    report = None
    try:
        if not args.no_compile:
            report = _compiled_report(args, config, architecture, machine)
    except NoCompiler as error:
        if args.fit:
            raise
        print(f"Memory is by arithmetic alone, since {error}", file=sys.stderr)
    if report is None:
        report = dataclasses.asdict(plan.by_arithmetic(config, architecture, machine))
        report |= {"flags": [], "suggestion": None}

    mesh_flags = [f"--config.mesh.{axis}={size}" for axis, size in report["mesh"].items()]
    planned = load_config(args.config, [*args.overrides, *report["flags"], *mesh_flags])
    lengths = Lengths(**{name: getattr(args, name) for name in _LENGTHS if getattr(args, name)})
    try:
        report |= price.price_config(planned, machine, lengths, args.search_seconds, args.search_rate)
    except UserError as error:
        if report["fits"] is None:  # so there is nothing else to report
            raise
        print(f"mrsearch: warning: cannot price the step: {error}", file=sys.stderr)
        report["priced_seconds"] = None
    print(json.dumps(report) if args.json else _describe(args.config, report))


def _compiled_report(args: argparse.Namespace, config: Any, architecture: Any, machine: Any) -> dict[str, Any]:
    """Returns the compiler's verdict, with the flags that `--fit` chose, or a suggestion if the config does not fit."""
    from mrsearch_jax.perf import fitting, plan

    def measure(settings: Any, where: Any) -> plan.Plan:
        sizes = plan.sized_for(settings, architecture, where)
        print(
            f"Trying {where.name} with mesh.model={sizes.mesh.model} and {sizes.engine.slots} slots...", file=sys.stderr
        )
        return plan.by_compiler(settings, architecture, where, args.quick)

    own = None if args.fit else measure(config, machine)
    choice = None
    if not (own and own.fits):
        choice = fitting.fit(config, architecture, machine, measure)
        choice = choice or fitting.other_machine(config, architecture, machine, measure)
    found = dataclasses.asdict(choice.plan) | {"flags": choice.flags} if choice else None
    if args.fit and found and found["tpu"] == machine.name:
        return found | {"suggestion": None}
    if own is None:  # the config's own mesh need not exist on this machine
        own = measure(config.with_values({"mesh.data": 0, "mesh.model": 0}), machine)
    return dataclasses.asdict(own) | {"flags": [], "suggestion": found}


def _describe(name: str, report: dict[str, Any]) -> str:
    verdict = {True: "fits", False: "does not fit", None: "may fit"}[report["fits"]]
    lines = [f"{name} {verdict} {_headline(report)}"]
    if report["compiler_bytes"]:
        lines.append(f"  By the compiler: {_sizes(report['compiler_bytes'])}")
    lines.append("  The largest arrays, by arithmetic:")
    lines += [f"    {phase:<9} {_sizes(parts)}" for phase, parts in report["estimated_bytes"].items()]
    if report["priced_seconds"]:
        lines += _describe_price(report)
    if report["flags"]:
        lines.append(f"Train with: {' '.join(report['flags'])}")
    if other := report["suggestion"]:
        if other["tpu"] != report["tpu"]:
            lines.append(f"No mesh, slot count or micro-batch size that was tried fits {report['tpu']}.")
        lines.append(f"It fits {_headline(other)}")
        lines.append(f"Train there with: {' '.join(other['flags']) or 'the same flags'}")
    elif report["fits"] is False:
        lines.append("No machine was found that fits. Try --config.lora.rank=32, or a smaller model or context_tokens.")
    return "\n".join(lines)


def _describe_price(report: dict[str, Any]) -> list[str]:
    seconds = report["priced_seconds"]
    fastest, slowest = report["priced_range"]["seconds"]
    lines = [
        f"  A step is priced at {seconds['step']:.0f} s, and likely takes {fastest:.0f} to {slowest:.0f}. "
        "That is a roofline estimate, and no timing."
    ]
    for phase, label in (("sample", "sampling"), ("update", "updating")):
        parts = report["priced_seconds_by_part"][phase]
        spent = ", ".join(f"{kind} {value:.1f}" for kind, value in parts.items() if value)
        lines.append(f"    {label:<9} {seconds[phase]:.0f} s: {spent}")
    lines.append(
        "  It assumes that rollouts take every turn, with {prompt} tokens in a prompt, {turn} in a turn and {passages} "
        "from a search.\n  Set yours with --prompt-tokens, --turn-tokens and --passage-tokens.".format(
            **report["priced_lengths"]
        )
    )
    rate, assumption = report["priced_search"].values()
    lines.append(f"  Search{f' answers {rate:,.0f} queries a second' if rate else ''}: {assumption}.")
    fewest, most = report["priced_range"]["hours"]
    parts = ", ".join(f"{name.replace('_', ' ')} {hours:.1f}" for name, hours in report["priced_hours_by_part"].items())
    lines.append(
        f"  The run is priced at {report['priced_hours']:.1f} hours ({fewest:.1f} to {most:.1f}), "
        f"or {report['priced_chip_hours']:,.0f} chip-hours: {parts}."
    )
    return lines


def _headline(report: dict[str, Any]) -> str:
    peak = report["peak_bytes_per_chip"] / 2**30
    limit = report["hbm_bytes_per_chip"] / 2**30
    bound = "at least " if report["source"] == "arithmetic" else ""
    return (
        f"{report['tpu']}: {bound}{peak:.2f} of {limit:.2f} GiB per chip, in {report['dtype']}\n"
        f"  Mesh {report['mesh']['data']} data x {report['mesh']['model']} model; each data shard has "
        f"{report['slots']} slots, a cache of {report['cache_tokens']:,} tokens and micro-batches of "
        f"{report['micro_batch_tokens']:,}; remat is {'on' if report['remat'] else 'off'}"
    )


def _sizes(parts: dict[str, int]) -> str:
    return ", ".join(f"{name} {size / 2**30:.2f}" for name, size in parts.items()) + " GiB"
