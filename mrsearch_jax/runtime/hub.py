"""Downloading from the Hugging Face hub, and telling the user's mistakes from the hub's troubles."""

import contextlib
import functools
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tenacity

from mrsearch_jax.errors import Outage, UserError
from mrsearch_jax.runtime import progress
from mrsearch_jax.runtime.paths import lack_of_room

_WAITS = (5, 15, 45, 120, 120)  # seconds; together they outlast the five minutes over which the hub counts requests
_SIGN_IN = "set HF_TOKEN to a token of yours, or run `hf auth login`"


def download(model: str, patterns: list[str]) -> Path:
    """The cache's folder, with the files that match. If they are all there, the hub need not answer."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, snapshot_download

    def fetch() -> str:
        commit = None
        # A mirror can list a commit that it does not hold, so ask which one it serves.
        with contextlib.suppress(Exception):  # the download then reports the trouble, or uses the cache
            commit = get_hf_file_metadata(hf_hub_url(model, "config.json")).commit_hash
        folder = snapshot_download(model, revision=commit, allow_patterns=patterns)
        if commit:
            hf_hub_download(model, "config.json")  # notes that commit as the newest, for use offline
        return folder

    return _patiently(fetch, f"model {model!r}", "name a folder", functools.partial(_explained, model))


def download_data(repository: str, filename: str) -> Path:
    """One file of a data set."""
    from huggingface_hub import hf_hub_download

    def explained(error: Exception, _: int) -> Exception:
        kind = Outage if _is_unreachable(error) else UserError
        return kind(f"cannot download {filename} from {repository} ({_reason(error)}); --from takes a copy")

    def fetch() -> str:
        return hf_hub_download(repository, filename, repo_type="dataset")

    return _patiently(fetch, f"{filename} of {repository}", "name a copy with --from", explained)


def _patiently(
    fetch: Callable[[], str], what: str, otherwise: str, explained: Callable[[Exception, int], Exception]
) -> Path:
    def trouble(error: BaseException | None) -> str:
        return f"the hub answered {_status(error)} for {what}"

    def announce(state: Any) -> None:
        progress.note(f"Trying again in {state.upcoming_sleep:g} s: {trouble(state.outcome.exception())}.")

    wait, stop = tenacity.wait_chain(*map(tenacity.wait_fixed, _WAITS)), tenacity.stop_after_attempt(len(_WAITS) + 1)
    retrying = tenacity.Retrying(time.sleep, stop, wait, tenacity.retry_if_exception(_is_busy), before_sleep=announce)
    try:
        return Path(retrying(fetch))
    except tenacity.RetryError as error:
        raise Outage(
            f"{trouble(error.last_attempt.exception())}, {len(_WAITS) + 1} times: it is busy or down. Try later, "
            f"or {otherwise}. For a higher rate limit, {_SIGN_IN}"
        ) from error
    except Exception as error:  # the hub client's errors share no narrower base
        raise explained(error, _status(error)) from error


def _is_busy(error: BaseException) -> bool:
    return _status(error) in (408, 429) or _status(error) >= 500


def _causes(error: BaseException | None) -> Iterator[Any]:
    """The client often wraps the reason in an error about its cache."""
    while error:
        yield error
        error = error.__cause__


def _status(error: BaseException | None) -> int:
    """0 if the hub gave none. Its Xet storage raises a bare error, with the status in its text if it got one."""
    if type(error) in (RuntimeError, OSError) and re.search(r"\bCAS\b|xet|Data processing error", str(error)):
        found = re.search(r"\b([45]\d\d) [A-Z]", str(error))
        return int(found[1]) if found else 0 if lack_of_room(error) else 503
    return next((cause.response.status_code for cause in _causes(error) if hasattr(cause, "response")), 0)


def _reason(error: Exception) -> str:
    return str([*_causes(error)][-1]).strip().partition("\n")[0]


def _is_unreachable(error: Exception) -> bool:
    """By name, since releases of the client use different HTTP libraries."""
    return any(kind.__name__ == "TransportError" for cause in _causes(error) for kind in type(cause).__mro__)


def _explained(model: str, error: Exception, status: int) -> Exception:
    from huggingface_hub import constants, errors

    def caused_by(kind: type) -> bool:
        return any(isinstance(cause, kind) for cause in _causes(error))

    reason = _reason(error)
    if caused_by(errors.HFValidationError):
        return UserError(f"model {model!r} is not a folder, nor a hub id of the form OWNER/NAME: check the path")
    if caused_by(errors.GatedRepoError):
        return UserError(f"model {model!r} is gated: ask for access at {constants.ENDPOINT}/{model}, then {_SIGN_IN}")
    # To a stranger, the hub answers 401 for a model that is absent as for one that is private.
    if caused_by(errors.RepositoryNotFoundError) or (status == 401 and "Invalid credentials" not in str(error)):
        return UserError(
            f"model {model!r} is not a folder, and the hub shows no such model: check the spelling. "
            f"If it is private, {_SIGN_IN}"
        )
    if status in (401, 403):
        return UserError(f"the hub refused model {model!r} ({status}): your token may not be valid for it; {_SIGN_IN}")
    if caused_by(errors.OfflineModeIsEnabled):
        return UserError(f"model {model!r} is neither a folder nor in the cache: unset HF_HUB_OFFLINE to download it")
    if _is_unreachable(error):
        return Outage(f"model {model!r} is not a folder, and the hub cannot be reached ({reason}): check the network")
    return UserError(f"model {model!r} is not a folder, and the hub did not supply it: {reason}")
