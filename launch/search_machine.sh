#!/usr/bin/env bash
# A Compute Engine machine that serves search to the slices of its network, and to nothing else.
checkout=$(cd "$(dirname "$0")/.." && pwd)
PYTHONPATH=$checkout exec python3 -B -m mrsearch_jax.cloud.search_machine "$@"
