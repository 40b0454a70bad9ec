"""The `plan` command."""

import argparse
import dataclasses
import json
import math
import sys
from typing import Any

_SUMMARY = "compile the training step for a TPU slice, with no TPU, and report whether it fits"


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("plan", help=_SUMMARY, description=_SUMMARY, allow_abbrev=False)
    parser.epilog = "Any config field is set as --config.NAME=VALUE."
    parser.add_argument("--config", required=True, help="a shipped config's name or a file; :VARIANT may follow")
    parser.add_argument("--tpu", required=True, help="a v4, v5e, v5p or v6e slice, such as v5p-32")
    parser.add_argument("--fit", action="store_true", help="choose a mesh, slots and micro-batch size that fit")
    parser.add_argument(
        "--quick", action="store_true", help="optimise less than a run does: sooner, but the peak is rougher"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=_plan, overrides=[])


def _plan(args: argparse.Namespace) -> None:
    from mrsearch_jax.config import load_config
    from mrsearch_jax.config.fields import check_trainable
    from mrsearch_jax.config.loading import make_config
    from mrsearch_jax.perf.slices import Slice, find_slice

    config, tpu = load_config(args.config, args.overrides), find_slice(args.tpu)
    check_trainable(make_config(config.to_dict() | {"data": {"train": "not read"}}))
    import jax

    jax.config.update("jax_platforms", "cpu")  # so that it opens no chip, even on a TPU machine
    from mrsearch_jax.perf import fitting, plan

    architecture = plan.architecture_of(config)

    def measure(settings: Any, where: Slice) -> plan.Plan:
        mesh, slots = settings.mesh, settings.engine.slots
        print(f"Trying {where.name} with mesh.model={mesh.model} and {slots} slots...", file=sys.stderr)
        return plan.measure(settings, architecture, where, args.quick)

    own = None if args.fit else measure(config, tpu)
    chosen = None
    if not (own and own.fits):
        chosen = fitting.fit(config, architecture, tpu, measure)
        chosen = chosen or fitting.other_slice(config, architecture, tpu, measure)
    if args.fit and chosen and chosen.plan.tpu == tpu.name:
        report = dataclasses.asdict(chosen.plan) | {"flags": chosen.flags, "suggestion": None}
    else:
        if args.fit:  # the config's own mesh need not exist on this slice
            config.mesh.update(data=0, model=math.gcd(config.mesh.model, tpu.chips_per_host))
        suggestion = chosen and dataclasses.asdict(chosen.plan) | {"flags": chosen.flags}
        report = dataclasses.asdict(own or measure(config, tpu)) | {"flags": [], "suggestion": suggestion}
    print(json.dumps(report) if args.json else _describe(args.config, report))


def _describe(name: str, report: dict[str, Any]) -> str:
    lines = [f"{name} {'fits' if report['fits'] else 'does not fit'} {_headline(report)}"]
    if report["compiler_bytes"]:
        lines.append(f"  By the compiler: {_sizes(report['compiler_bytes'])}")
    lines.append("  The largest arrays, by arithmetic:")
    lines += [f"    {phase:<9} {_sizes(parts)}" for phase, parts in report["estimated_bytes"].items()]
    if report["flags"]:
        lines.append(f"Train with: {' '.join(report['flags'])}")
    if other := report["suggestion"]:
        if other["tpu"] != report["tpu"]:
            lines.append(f"No mesh, slot count or micro-batch size that was tried fits {report['tpu']}.")
        lines.append(f"It fits {_headline(other)}")
        lines.append(f"Train there with: {' '.join(other['flags']) or 'the same flags'}")
    elif not report["fits"]:
        lines.append("No slice was found that fits. Try --config.lora.rank=32, or a smaller model or context_tokens.")
    return "\n".join(lines)


def _headline(report: dict[str, Any]) -> str:
    peak, limit = report["peak_bytes_per_chip"] / 2**30, report["hbm_bytes_per_chip"] / 2**30
    return (
        f"{report['tpu']}: {'at least ' * (report['source'] == 'arithmetic')}{peak:.2f} of {limit:.2f} GiB per chip\n"
        f"  Mesh {report['mesh']['data']} data x {report['mesh']['model']} model; each data shard has "
        f"{report['slots']} slots and micro-batches of {report['micro_batch_tokens']} tokens"
    )


def _sizes(parts: dict[str, int]) -> str:
    return ", ".join(f"{name} {size / 2**30:.2f}" for name, size in parts.items()) + " GiB"
