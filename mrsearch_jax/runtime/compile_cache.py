"""JAX's persistent compilation cache, so that a second start does not compile the step again.

A cache holds code that will run. So it lives in a private folder of the user's, and never in a workdir.
"""

import os
import sys
from importlib import metadata
from pathlib import Path

from packaging.version import Version

_FIRST_WITH_CALLBACKS = Version("0.11.2")  # earlier releases of JAX cannot cache a program that calls the host
_MAX_BYTES = 4 * 2**30


def use_compile_cache() -> None:
    """Turns the cache on, unless the user has set one up or turned it off. It does not import JAX."""
    if Version(metadata.version("jax")) < _FIRST_WITH_CALLBACKS:
        return
    jax = sys.modules.get("jax")
    is_set_up = "JAX_COMPILATION_CACHE_DIR" in os.environ or (jax and jax.config.jax_compilation_cache_dir is not None)
    if is_set_up or not (folder := _private_folder()):
        return
    if jax:
        from jax.experimental.compilation_cache import compilation_cache

        jax.config.update("jax_compilation_cache_dir", str(folder))
        if jax.config.jax_compilation_cache_max_size < 0 and "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
            jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)
        compilation_cache.reset_cache()  # JAX remembers that it had none at its first compilation
    else:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MAX_BYTES))


def _private_folder() -> Path | None:
    """Returns the cache's folder, or None if this user cannot write there or others can."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mrsearch", "compiled")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):  # the second, for a user without a home
        return None
    is_private = status.st_uid == os.getuid() and not status.st_mode & 0o022
    return folder if is_private and os.access(folder, os.W_OK) else None
