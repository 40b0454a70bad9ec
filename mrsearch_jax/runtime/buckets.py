"""The settings of gcsfs, the client of Google Cloud Storage, and which failures of a bucket may pass."""

import logging
import re

import fsspec.config

# TensorStore raises ValueError for everything, and names gRPC's status code in the message.
_PASSING_CODES = re.compile(r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED):")


def configure_client() -> None:
    """Must come before the first use of a bucket, since epath makes one client and keeps it."""
    # Other hosts and TensorStore write behind gcsfs's back, so what it remembers of a folder would be wrong.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # it logs a traceback for every error that it then raises


def may_pass(error: Exception) -> bool:
    """Returns whether a bucket's client gave up on a failure that may pass. It has already retried it."""
    from gcsfs.retry import HttpError, is_retriable

    if isinstance(error, HttpError) and error.code == 401:  # gcsfs retries an expired login, which only the user renews
        return False
    return is_retriable(error) or isinstance(error, TimeoutError) or bool(_PASSING_CODES.search(str(error)))
