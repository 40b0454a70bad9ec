#!/usr/bin/env bash
# Trains, evaluates and prints table 1 of the MR-Search paper. See docs/reproducing.md, or pass --help.
#
#   launch/table1.sh --folder=runs/desk
#   launch/table1.sh --scale=paper --folder=gs://BUCKET/tables --search=SPEC    # on every host of a slice
set -euo pipefail
PATH=$PATH:$(dirname "$0")/../.venv/bin
exec mrsearch table table1 "$@"
