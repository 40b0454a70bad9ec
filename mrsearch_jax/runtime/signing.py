"""Signatures that tell this user's own runs from runs that somebody else made. Only the standard library is used."""

import contextlib
import hashlib
import hmac
import json
import os
import secrets
import tempfile
from pathlib import Path
from typing import Any

KEY_VARIABLE = "MRSEARCH_SIGNING_KEY"


def user_key() -> str:
    """Returns this user's secret: the environment variable, or else a private file that is made on first use."""
    if key := os.environ.get(KEY_VARIABLE):
        return key
    file = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "mrsearch", "signing-key")
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        # A link appears whole and never replaces a file, so two first uses at once end up with the same key.
        with tempfile.NamedTemporaryFile("w", dir=file.parent) as new, contextlib.suppress(FileExistsError):
            print(secrets.token_hex(32), file=new, flush=True)
            os.link(new.name, file)
    return file.read_text().strip()


def sign(value: Any) -> str:
    """Returns this user's signature of a JSON value. It is empty if the user has no key and none can be stored."""
    try:
        key = user_key()
    except OSError:
        return ""
    return key and hmac.new(key.encode(), json.dumps(value, sort_keys=True).encode(), hashlib.sha256).hexdigest()


def is_signed(value: Any, signature: object) -> bool:
    """Returns whether `signature` is this user's signature of `value`."""
    return bool(signature) and hmac.compare_digest(sign(value).encode(), str(signature).encode(errors="replace"))
