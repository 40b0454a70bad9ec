"""Downloads from the Hugging Face hub, whose client does the retrying. A failure is a `UserError` or an `Outage`."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

from mrsearch_jax.errors import Outage, UserError
from mrsearch_jax.runtime.paths import lack_of_room

_SIGN_IN = "set HF_TOKEN to a token of yours, or run `hf auth login`"


def download(model: str, patterns: list[str]) -> Path:
    """Returns the cache's folder, with the files that match. If they are all there, the hub need not answer."""
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    try:
        # Take the commit from a file. The client retries that request, but not its own request for the newest commit.
        # And a mirror can name a newest commit that it does not hold.
        commit = None
        with contextlib.suppress(errors.EntryNotFoundError):  # an adapter has no config.json
            commit = Path(hf_hub_download(model, "config.json")).parent.name
        return Path(snapshot_download(model, revision=commit, allow_patterns=patterns))
    except Exception as error:  # the client's errors share no narrower base
        if _may_pass(error):
            raise _outage(error, f"model {model!r}", "name a folder") from error
        raise UserError(_mistake(error, model)) from error


def download_data(repository: str, filename: str, folder: Path | None = None) -> Path:
    """Returns one file of a data set, which is put in `folder` if that is given, and else in the cache."""
    from huggingface_hub import hf_hub_download

    otherwise = f"put a copy in {folder}" if folder else "name a copy with --from"
    try:
        return Path(hf_hub_download(repository, filename, repo_type="dataset", local_dir=folder))
    except Exception as error:
        if _may_pass(error):
            raise _outage(error, f"{filename} of {repository}", otherwise) from error
        raise UserError(f"cannot download {filename} from {repository} ({_reason(error)}): {otherwise}") from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error and what caused it. The client often wraps the reason in an error about its cache."""
    while error:
        yield error
        error = error.__cause__


def _caused_by(error: Exception, *kinds: type) -> bool:
    return any(isinstance(cause, kinds) for cause in _causes(error))


def _status(error: Exception) -> int:
    """Returns the HTTP status behind the error, or 0 if there is none."""
    return next((cause.response.status_code for cause in _causes(error) if hasattr(cause, "response")), 0)


def _reason(error: Exception) -> str:
    *_, first_cause = _causes(error)
    return str(first_cause).strip().partition("\n")[0]


def _may_pass(error: Exception) -> bool:
    """Returns whether the same download may work later. It may, unless the hub or this machine has refused it."""
    from huggingface_hub import errors

    if status := _status(error):
        return status in (408, 429) or status >= 500
    is_read_only = getattr(error, "errno", None) == errno.EROFS
    refusals = (errors.HFValidationError, errors.OfflineModeIsEnabled, PermissionError)
    return not (_caused_by(error, *refusals) or is_read_only or lack_of_room(error))


def _outage(error: Exception, what: str, otherwise: str) -> Outage:
    if status := _status(error):
        return Outage(
            f"the hub answered {status} for {what}: it is busy or down. Try later, or {otherwise}. "
            f"For a higher rate limit, {_SIGN_IN}"
        )
    return Outage(f"the hub cannot be reached for {what} ({_reason(error)}): check the network, or {otherwise}")


def _mistake(error: Exception, model: str) -> str:
    """Returns the cause of a refused download, and its cure."""
    from huggingface_hub import constants, errors

    if _caused_by(error, errors.HFValidationError):
        return f"model {model!r} is not a folder, nor a hub id of the form OWNER/NAME: check the path"
    if _caused_by(error, errors.GatedRepoError):
        return f"model {model!r} is gated: ask for access at {constants.ENDPOINT}/{model}, then {_SIGN_IN}"
    if _caused_by(error, errors.OfflineModeIsEnabled):
        return f"model {model!r} is neither a folder nor in the cache: unset HF_HUB_OFFLINE to download it"
    # The hub answers 401 alike for a model that is absent, one that is private, and a token that it does not know.
    if _caused_by(error, errors.RepositoryNotFoundError) or _status(error) == 401:
        return (
            f"model {model!r} is not a folder, and the hub shows no such model: check the spelling. "
            f"If it is private, or your token has expired, {_SIGN_IN}"
        )
    if _status(error) == 403:
        return f"the hub refused model {model!r} (403): your token may not be valid for it; {_SIGN_IN}"
    return f"model {model!r} is not a folder, and the hub did not supply it: {_reason(error)}"
