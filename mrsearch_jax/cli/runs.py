"""The commands that run a model: train, eval, ask, export and bench."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mrsearch_jax.paths import expand_home

_FIELDS = "Any config field is set as --config.NAME=VALUE."
_MODEL = "a workdir, one of its checkpoints, a Hugging Face folder or a hub id"
_CONFIG = "a shipped config's name, such as demo or smol, or the path of a Python file; :VARIANT may follow"
_PROFILE = "write a profiler trace of the first step there, for XProf or TensorBoard"
_JOBS = ("train", "eval", "bench")  # the commands that several hosts can share


def register(commands: argparse._SubParsersAction) -> None:
    def command(name: str, summary: str, handler: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        def run(args: argparse.Namespace) -> None:
            _prepare_jax()
            if name in _JOBS:
                from mrsearch_jax.hosts import job

                job.run(lambda: handler(args), on_tpu=_has_tpu() and os.environ.get("JAX_PLATFORMS") != "cpu")
            else:
                handler(args)

        parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        parser.set_defaults(run=run)
        if name != "export":
            parser.set_defaults(overrides=[])
            parser.epilog = _FIELDS
        return parser

    parser = command("train", "train with MR-Search, or resume the run in the workdir", _train)
    parser.add_argument("--config", required=True, help=_CONFIG)
    parser.add_argument("--workdir", required=True, help="the folder for checkpoints and logs, local or gs://")
    parser.add_argument("--profile", metavar="FOLDER", type=_local_folder, help=_PROFILE)

    parser = command("eval", "score a model on the config's data.eval", _evaluate)
    parser.add_argument("--config", help=_CONFIG + "; by default, the workdir's own")
    parser.add_argument("--model", help=_MODEL + "; by default, the config's")
    parser.add_argument(
        "--out", required=True, help="the folder for results.json and trajectories.jsonl, local or gs://"
    )
    parser.add_argument("--limit", type=int, default=0, help="score only the first so many of each source")

    parser = command("ask", "answer one question, showing each search and answer", _ask)
    parser.add_argument("question")
    parser.add_argument("--config", help=_CONFIG + "; by default, the workdir's own")
    parser.add_argument("--model", required=True, help=_MODEL)
    parser.add_argument("--search", help="an index folder or a server's URL; by default, the workdir's")

    parser = command("export", "write a run's latest policy as a folder that transformers loads", _export)
    parser.add_argument("workdir", help="a workdir, or one of its checkpoints")
    parser.add_argument("out", type=Path)

    parser = command("bench", "time one training step on a fixed workload", _bench)
    parser.add_argument("workload", type=Path, help="a JSON file; see docs/performance.md")
    parser.add_argument("--profile", metavar="FOLDER", type=_local_folder, help=_PROFILE)


def _local_folder(name: str) -> Path:
    if "://" in name:
        raise argparse.ArgumentTypeError(f"{name} is not a local folder")
    return expand_home(name)


def _has_tpu() -> bool:
    return any(Path("/dev").glob("accel[0-9]*")) or any(Path("/dev/vfio").glob("[0-9]*"))


def _prepare_jax() -> None:
    """What must be set before JAX starts."""
    # On a machine without TPU chips, libtpu would ask a cloud metadata server about them, or complain.
    if not _has_tpu():
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v6e-4")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    # Several CPU devices need more threads than a small machine has cores, or callbacks deadlock.
    flag = re.search(r"device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    if os.environ.get("JAX_NUM_CPU_DEVICES", flag[1] if flag else "1") != "1":
        os.environ.setdefault("PJRT_NPROC", str(max(16, os.cpu_count() or 0)))
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # such as that PyTorch is absent
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _config(args: argparse.Namespace, *defaults: str) -> Any:
    """The named config; else the one that the model was trained with, on the devices here; else the defaults."""
    from mrsearch_jax.config import load_config
    from mrsearch_jax.config.loading import make_config
    from mrsearch_jax.workdir.folder import Workdir

    overrides = [*defaults, *args.overrides]
    if args.config:
        return load_config(args.config, overrides)
    checkpoint = Workdir.find_checkpoint(args.model or "")
    saved = checkpoint[0].read()["config"] if checkpoint else {}
    return make_config(saved | {"mesh": {}}, overrides)


def _train(args: argparse.Namespace) -> None:
    from mrsearch_jax.config import load_config
    from mrsearch_jax.config.fields import check_trainable

    config = load_config(args.config, args.overrides)
    check_trainable(config)
    from mrsearch_jax.trainer.train import train  # slow, so only once the config has passed

    train(config, args.workdir, args.profile)


def _evaluate(args: argparse.Namespace) -> None:
    from mrsearch_jax.cli.display import print_results
    from mrsearch_jax.errors import UserError
    from mrsearch_jax.hosts import together
    from mrsearch_jax.trainer.evaluate import evaluate

    config = _config(args)
    if not (model := args.model or config.model):
        raise UserError("there is no model to evaluate: name one with --model")
    if args.limit < 0:
        raise UserError(f"--limit must be at least 0, not {args.limit}")
    results = evaluate(config, model, args.out, args.limit)
    if together.is_first():
        print_results(results["datasets"])


def _ask(args: argparse.Namespace) -> None:
    from mrsearch_jax.cli.display import print_answer
    from mrsearch_jax.trainer.ask import ask

    search = [f"--config.search={args.search}"] if args.search else []
    alone = ("engine.slots=1", "mesh.data=1", "data.corpus=")
    without_gold = ("reward=em", "agent.reveal_outcome=false", "agent.stop_on_success=false")
    config = _config(args, *(f"--config.{field}" for field in alone + without_gold), *search)
    print_answer(ask(config, args.model, args.question))


def _export(args: argparse.Namespace) -> None:
    from mrsearch_jax.trainer.export import export

    export(args.workdir, expand_home(args.out))
    print(f"Wrote {args.out}")


def _bench(args: argparse.Namespace) -> None:
    from mrsearch_jax.hosts import together
    from mrsearch_jax.perf.bench import bench

    figures = bench(args.workload, args.overrides, args.profile)
    if together.is_first():
        print(json.dumps(figures))
