#!/usr/bin/env bash
# Trains, evaluates and prints the main table of the LaMer paper. See docs/reproducing.md, or pass --help.
#
#   launch/lamer_table.sh --folder=runs/desk
#   launch/lamer_table.sh --scale=paper --folder=gs://BUCKET/tables    # on every host of a slice
set -euo pipefail
PATH=$PATH:$(dirname "$0")/../.venv/bin
exec mrsearch table lamer "$@"
