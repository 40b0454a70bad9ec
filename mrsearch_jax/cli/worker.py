"""A sweep's worker: it runs one command for each line of its input, and so keeps what it has compiled."""

import io
import json
import os
import sys
from contextlib import redirect_stderr, suppress

from mrsearch_jax.cli import main

if __name__ == "__main__":
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # whatever a user's code prints is no reply
    with suppress(KeyboardInterrupt):
        for line in sys.stdin:
            with redirect_stderr(errors := io.StringIO()):
                status = main(json.loads(line))
            print(json.dumps([status, errors.getvalue()]), file=replies, flush=True)
