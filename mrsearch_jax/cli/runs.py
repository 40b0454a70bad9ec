"""The commands that run a model: train, eval, ask, export, bench and check."""

import argparse
import json
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path

from mrsearch_jax.runtime.environment import may_have_other_hosts, prepare_jax
from mrsearch_jax.runtime.paths import Scratch, expand_home, write_atomically
from mrsearch_jax.runtime.stopping import stopping_on_signals

_FIELDS = "Any config field is set as --config.NAME=VALUE."
_MODEL = "a workdir, one of its checkpoints, a Hugging Face folder, a hub id, or a hosted http(s)://HOST/v1#NAME"
_CONFIG = "a shipped config's name, such as demo or smol, or the path of a Python file; :VARIANT may follow"
_PROFILE = "write a profiler trace of the first step there, for XProf or TensorBoard"
TRUST = "let the config of somebody else's run pick code to run, secrets to read and addresses to contact"
_BENCH = f"""\
{_FIELDS} Unless you set them, the step has one mini-batch,
no remat, and rows twice as long as the longest rollout. To tell prefill from decoding, it makes one
more callback in each round.

fields of a workload:
  model, dtype    as in a config
  search_seconds  optional: how long each batch of searches takes
  groups          for each question, its prompt (a length in tokens) and its rollouts. A rollout has
                  rewards, one for each episode, and turns. A turn has its episode, samples exactly
                  `generate` tokens, and is then given `append` more

keys of the JSON object on the last line, beside counts such as sampled_tokens and some metrics:
  step, compile, sample, update  seconds
  prefill, decode, host          the parts of sample; mixed passes count as decode
  prefill_useful, decode_useful, update_useful
                                 real tokens, as a share of the positions computed
  share_of_peak                  real tokens' matmuls with the policy's weights (no attention or remat)
                                 per second, as a share of the devices' best square matmul, peak_gflops
  device_gb, peak_gb             the program's arrays on one device; the most that the process held"""
_JOBS = ("train", "eval", "bench", "check")  # the commands that several hosts can share


def register(commands: argparse._SubParsersAction) -> None:
    def command(name: str, summary: str, handler: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        def run(args: argparse.Namespace) -> None:
            prepare_jax()
            if name in _JOBS:
                from mrsearch_jax.runtime import job

                job.run(lambda: handler(args), find_hosts=may_have_other_hosts())
            else:
                with stopping_on_signals():
                    handler(args)

        parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        parser.set_defaults(run=run)
        if name in ("train", "eval", "ask"):
            parser.add_argument("--trust", action="store_true", help=TRUST)
        if name != "export":
            parser.set_defaults(overrides=[])
            parser.epilog = _FIELDS
        return parser

    parser = command("train", "train with MR-Search, or resume the run in the workdir", _train)
    parser.add_argument("--config", help=_CONFIG + "; by default, the workdir's own")
    parser.add_argument("--workdir", required=True, help="the folder for checkpoints and logs, local or gs://")
    parser.add_argument("--tuned", type=expand_home, metavar="FILE", help="take the flags that check has written there")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--continue-from", default="", metavar="WORKDIR", help="begin a new workdir as a copy of that")
    start.add_argument("--fork-from", metavar="CHECKPOINT", help="go on from RUN/checkpoints/STEP, with your changes")
    parser.add_argument("--profile", metavar="FOLDER", type=_local_folder, help=_PROFILE)

    parser = command("eval", "score a model on the config's data.eval", _evaluate)
    parser.add_argument("--config", help=_CONFIG + "; by default, the workdir's own")
    parser.add_argument("--model", help=_MODEL + "; by default, the config's")
    parser.add_argument("--out", help="a folder for results.json and trajectories.jsonl, local or gs://")
    parser.add_argument("--limit", type=int, default=0, help="score only the first so many of each source")
    parser.add_argument("--by", action="append", default=[], metavar="FIELD", help="also score each value of a column")

    parser = command("ask", "answer one question, showing each search and answer", _ask)
    parser.add_argument("question")
    parser.add_argument("--config", help=_CONFIG + "; by default, the workdir's own")
    parser.add_argument("--model", required=True, help=_MODEL)
    parser.add_argument("--search", help="an index folder or a server's URL; by default, the workdir's")

    parser = command("export", "write a run's latest policy as a folder that transformers loads", _export)
    parser.add_argument("workdir", help="a workdir, or one of its checkpoints")
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), default="float32", help="bfloat16 rounds small updates away"
    )
    parser.add_argument("--adapter", action="store_true", help="write a LoRA run's adapter, for PEFT, and do not merge")

    parser = command("bench", "time one training step on a fixed workload", _bench)
    parser.epilog = _BENCH
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("workload", type=Path, help="a JSON file, such as benchmarks/workload.json")
    parser.add_argument(
        "--shapes", metavar="MODEL", help="random weights in that model's shapes, such as Qwen/Qwen2.5-3B"
    )
    parser.add_argument("--profile", metavar="FOLDER", type=_local_folder, help=_PROFILE)

    parser = command("check", "try the devices and hosts for a few minutes, before a long job", _check)
    parser.add_argument("--config", help=_CONFIG + "; by default, paper_7b's paths, without tuning")
    parser.add_argument("--workdir", help="where to try a checkpoint, which is then removed; local or gs://")
    parser.add_argument("--limit", type=float, default=300, metavar="300", help="the seconds that each part may take")
    parser.add_argument("--no-tuning", action="store_true", help="do not time the real shapes on each candidate path")
    parser.add_argument("--tuned", type=expand_home, metavar="FILE", help="write the fastest flags there, for train")


def _local_folder(name: str) -> Path:
    if "://" in name:
        raise argparse.ArgumentTypeError(f"{name} is not a local folder")
    return expand_home(name)


def _train(args: argparse.Namespace) -> None:
    from mrsearch_jax.config import load_config
    from mrsearch_jax.config.checks import check_trainable
    from mrsearch_jax.config.fields import freeze

    if args.tuned:
        args.overrides = [*args.tuned.read_text(errors="replace").split(), *args.overrides]
    config = load_config(args.config, args.overrides) if args.config else None
    if not (config or args.fork_from):
        from mrsearch_jax.workdir.folder import Workdir

        config = Workdir(args.continue_from or args.workdir).config(args.overrides, args.trust)
    if config:
        check_trainable(freeze(config))
    from mrsearch_jax.cli.display import print_conclusion
    from mrsearch_jax.perf.profiling import trace_folder, tracing
    from mrsearch_jax.runtime import multihost
    from mrsearch_jax.train.command import train, train_to_the_end  # slow, so only once the config has passed
    from mrsearch_jax.train.trainer import Trainer

    first_step = tracing(trace_folder(args.profile)) if args.profile else None
    if args.fork_from:
        options = {"config": config, "verbose": True, "trust": args.trust}
        trainer = Trainer.fork_from(args.fork_from, args.overrides, args.workdir, **options)
        rows, evaluated = train_to_the_end(trainer, first_step)
    else:
        rows, evaluated = train(config, args.workdir, args.continue_from, first_step)
    if multihost.is_first():
        print_conclusion(args.workdir, rows, evaluated)


def _evaluate(args: argparse.Namespace) -> None:
    from mrsearch_jax.cli.display import print_results
    from mrsearch_jax.errors import UserError
    from mrsearch_jax.evaluate.policy import config_for
    from mrsearch_jax.evaluate.scoring import evaluate
    from mrsearch_jax.runtime import multihost

    config = config_for(args.model or "", args.config, args.overrides, args.trust)
    if not (model := args.model or config.model):
        raise UserError("there is no model to evaluate: name one with --model")
    if args.limit < 0:
        raise UserError(f"--limit must be at least 0, not {args.limit}")
    scratch = Scratch()  # without --out, the scores are only printed
    results = evaluate(config, model, args.out or scratch.path, args.limit, by=args.by)
    if multihost.is_first():
        print_results(results)


def _ask(args: argparse.Namespace) -> None:
    from mrsearch_jax.cli.display import print_answer, turn_printer
    from mrsearch_jax.evaluate.policy import load_policy
    from mrsearch_jax.evaluate.scoring import as_questions

    (question,), search = as_questions(args.question), [f"--config.search={args.search}"] if args.search else []
    changes = ["--config.engine.slots=1", *(search and ["--config.data.corpus=", *search]), *args.overrides]
    with load_policy(args.model, changes, config=args.config, verbose=True, trust=args.trust) as policy:
        print_answer(policy.ask(question, turn_printer()))


def _export(args: argparse.Namespace) -> None:
    from mrsearch_jax.export.folder import export

    export(args.workdir, expand_home(args.out), args.dtype, args.adapter)
    print(f"Wrote {args.out}")


def _bench(args: argparse.Namespace) -> None:
    from mrsearch_jax.perf.bench import bench
    from mrsearch_jax.runtime import multihost

    figures = bench(args.workload, args.overrides, args.profile, args.shapes)
    if multihost.is_first():
        print(json.dumps(figures))


def _check(args: argparse.Namespace) -> None:
    import jax

    from mrsearch_jax.config import load_config
    from mrsearch_jax.config.loading import parse_flags
    from mrsearch_jax.errors import UserError
    from mrsearch_jax.perf.check import Stuck, Trial, run_parts
    from mrsearch_jax.perf.tuning import Tuner
    from mrsearch_jax.runtime import multihost

    if not 0 < args.limit <= 86400:
        raise UserError(f"--limit must be above 0 seconds and at most a day, not {args.limit:g}")
    # Without a config, it tries the paths and no particular model.
    small = [f"--config.mesh.model={math.gcd(jax.local_device_count(), 4)}", "--config.model=tiny"] * (not args.config)
    trial, failed = Trial(load_config(args.config or "paper_7b", small + args.overrides), args.workdir), []
    tuner = Tuner(trial.sized, trial.architecture, fixed=[name for name, _ in parse_flags(args.overrides)])
    tuning = [trial.tuning(tuner, args.limit)] if args.config and not args.no_tuning else []
    if show := multihost.is_first():
        print(f"{jax.device_count()} x {jax.devices()[0].device_kind} on {multihost.count()} host(s)", flush=True)
    try:
        for name, passed, seconds, detail in run_parts(trial.parts() + tuning, args.limit):
            failed += [] if passed else [f"{name}: {detail}"]
            if show:
                print(f"{'ok' if passed else 'FAILED':<6} {name:<18} {seconds:4.0f} s  {detail}", flush=True)
    except Stuck as error:
        if jax.distributed.is_initialized():  # the job ends every host
            raise
        print(f"mrsearch: error: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # Python's clean-up would wait for the devices
    if failed:
        multihost.raise_together(UserError("the check failed in " + "; and in ".join(failed)))
    if args.tuned:
        write_atomically(args.tuned, "".join(f"{flag}\n" for flag in tuner.flags))
