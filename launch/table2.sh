#!/usr/bin/env bash
# Trains, evaluates and prints table 2 of the MR-Search paper. See docs/reproducing.md, or pass --help.
#
#   launch/table2.sh --folder=runs/desk
#   launch/table2.sh --scale=paper --folder=gs://BUCKET/tables --search=SPEC    # on every host of a slice
set -euo pipefail
PATH=$PATH:$(dirname "$0")/../.venv/bin
exec mrsearch table table2 "$@"
