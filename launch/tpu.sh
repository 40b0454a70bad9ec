#!/usr/bin/env bash
# From nothing to a job on every host of a Cloud TPU slice, and back.
checkout=$(cd "$(dirname "$0")/.." && pwd)
# Not with -m, which would prefer a package in the current folder to that of this checkout.
run='import runpy, sys; sys.path[0] = sys.argv.pop(1); runpy.run_module(sys.argv.pop(1), {}, "__main__", True)'
exec python3 -B -c "$run" "$checkout" mrsearch_jax.cloud.tpu "$@"
