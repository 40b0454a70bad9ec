#!/usr/bin/env bash
# A Compute Engine machine that serves search to the slices of its network, and to nothing else.
checkout=$(cd "$(dirname "$0")/.." && pwd)
# Not with -m, which would prefer a package in the current folder to that of this checkout.
run='import runpy, sys; sys.path[0] = sys.argv.pop(1); runpy.run_module(sys.argv.pop(1), {}, "__main__", True)'
exec python3 -B -c "$run" "$checkout" mrsearch_jax.cloud.search_machine "$@"
