"""A job as the hosts of a slice run it: what comes before it, and the variables that it gets."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Sequence

from mrsearch_jax.cloud import barrier
from mrsearch_jax.cloud.hosts import Hosts, exported
from mrsearch_jax.cloud.options import say
from mrsearch_jax.cloud.slices import Sight, Slice
from mrsearch_jax.runtime.signing import KEY_VARIABLE, sign, user_key

_CACHE_FOLDER = "JAX_COMPILATION_CACHE_DIR"
# The job gets those of these that the user has set.
VARIABLES = (
    "TFDS_DATA_DIR",
    "HF_TOKEN",
    "WANDB_API_KEY",
    "MRSEARCH_ES_API_KEY",
    "MRSEARCH_ES_USER",
    "MRSEARCH_ES_PASSWORD",
    "MRSEARCH_ES_CA",
    _CACHE_FOLDER,
    "JAX_ENABLE_COMPILATION_CACHE",
)

_TUNED = "--tuned=~/.cache/mrsearch/tuned-flags"  # from `check` to `train`, on each host

# Runs commands one after another, until one fails. Each is given as its number of words, and then those words.
_IN_TURN = 'while (($1 < $# - 1)); do "${@:2:$1}" || exit; shift "$(($1 + 1))"; done; exec "${@:2}"'


def with_preparation(job: Sequence[str], check: bool) -> list[str]:
    """Returns the command that the hosts run for `job`.

    Before a job that trains or evaluates, they get what its config needs, wait for each other, and try the devices.
    """
    is_table = job[:2] == ["mrsearch", "table"] or bool(re.fullmatch(r"(\./)?launch/.*table.*\.sh", job[0]))
    if not (is_table or job[:2] in (["mrsearch", "train"], ["mrsearch", "eval"])):
        return list(job)
    # `--config NAME` becomes `--config=NAME`, so that each flag is one word.
    words = re.sub("\0(--config|--workdir|--search)\0", "\0\\1=", "\0".join(job)).split("\0")
    config_flags = [word for word in words if re.match("--(config|search=)", word)]
    if is_table and ("--alfworld" in job or job[2:3] == ["alfworld"]):
        config_flags.append("--config=alfworld")
    commands = [
        ["python", "-m", "mrsearch_jax.cloud.prepare", *config_flags],
        ["python", "-m", "mrsearch_jax.cloud.barrier"],
    ]
    if check and is_table:
        commands.append([*job, "--check"])
    elif check and job[1] == "train":
        check_flags = [word for word in words if re.match(r"--(config[=.]|workdir=)", word)]
        commands.append(["mrsearch", "check", *check_flags, _TUNED])
        job = [*job[:2], _TUNED, *job[2:]]  # a --tuned of the user's own comes later, and so wins
    commands.append(list(job))
    return ["bash", "-c", _IN_TURN, "job", *(word for command in commands for word in (str(len(command)), *command))]


def compilation_cache(job: Sequence[str], owner: str) -> dict[str, str]:
    """Returns the variables that give JAX a compilation cache which outlasts the slice, if the job has a bucket.

    Only host 0 writes to a cache, and every host reads it, so they must share one.
    """
    folder = os.environ.get(_CACHE_FOLDER, _own_cache_folder(job, owner))
    if not folder.startswith("gs://"):
        return {}
    # JAX enforces a size limit under a lock file, which it cannot make in a bucket.
    return {_CACHE_FOLDER: folder, "JAX_COMPILATION_CACHE_MAX_SIZE": "-1"}


def _own_cache_folder(job: Sequence[str], owner: str) -> str:
    """Returns a folder of the owner's in the bucket that the job writes to, or "" if there can be none.

    A cache holds code, and a run may be somebody else's. So the cache never lies inside a folder that the job names.
    """
    text = " ".join(job)  # so that the flags are found inside `bash -c` too
    output = re.search(r"""--(?:workdir|folder|out)[= ]["']?gs://([\w.-]+)/""", text)
    if not (output and owner):
        return ""
    folder = f"gs://{output[1]}/mrsearch-compiled/{owner}"
    named = re.findall(r"""gs://[^\s"';]+""", text)
    return "" if any(f"{folder}/".startswith(f"{other.rstrip('/')}/") for other in named) else folder


def start_job(slice_: Slice, sight: Sight, hosts: Hosts) -> bool:
    """Starts the job on every host, and returns whether that worked."""
    options = slice_.options
    place = slice_.place(sight)
    # A signature names this user alike on each of their slices, and does not give their key away.
    owner = "OWNER" if options.dry_run else sign("compilation cache")[:16]
    shared = compilation_cache(options.job, owner) | exported(*VARIABLES, *options.env) | place
    if shared.get(_CACHE_FOLDER) and not options.dry_run:
        say(f"the job's compilation cache is {shared[_CACHE_FOLDER]}")
    with contextlib.suppress(OSError):  # so that the job's runs count as the user's own
        shared[KEY_VARIABLE] = "" if options.dry_run else user_key()
    # A queued resource has no coordinator here, but its hosts are listed by their addresses.
    first_address = place.get("MRSEARCH_COORDINATOR", sight.hosts[0]).partition(":")[0]

    def variables_of(host: int) -> dict[str, str]:
        own_barrier = barrier.Barrier(first_address, barrier.PORT, len(sight.hosts), host, options.wait)
        variables = shared | {barrier.VARIABLE: json.dumps(own_barrier)}
        if place:
            variables["MRSEARCH_HOST"] = str(host)
        return variables

    return hosts.start(options.job, variables_of)
