"""How the modules that run on a host end."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable

from mrsearch_jax.errors import Outage, UserError


def run_on_host(command: Callable[[], int | None]) -> None:
    """Runs `command`, and exits as `mrsearch` does: the supervisor gives up after status 1, and restarts after 3."""
    try:
        sys.exit(command())
    except (UserError, OSError) as error:
        sys.exit(f"mrsearch: error: {error}")
    except (Outage, subprocess.CalledProcessError) as error:  # such as a failed download, which may work next time
        print(f"mrsearch: error: {error}", file=sys.stderr)
        sys.exit(3)
