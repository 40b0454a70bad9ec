#!/usr/bin/env bash
# From nothing to a job on every host of a Cloud TPU slice, and back.
checkout=$(cd "$(dirname "$0")/.." && pwd)
PYTHONPATH=$checkout exec python3 -B -m mrsearch_jax.cloud.tpu "$@"
