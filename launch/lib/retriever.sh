#!/usr/bin/env bash
# The search machine's job: fetch, index and serve. Run again, it goes on from where it was.
# usage: retriever.sh e5|bm25 CORPUS|wiki-18 ADDRESS PORT
set -euo pipefail

retriever=$1
corpus=$2
address=$3
port=$4
folder=$HOME/search
index=$folder/$retriever
options=()
mkdir -p "$folder"

if [[ $corpus == wiki-18 ]]; then
  corpus=$folder/wiki-18.jsonl.gz
  python -m mrsearch_jax.cloud.wiki18 "$folder" "${retriever/e5/vectors}"
  if [[ $retriever == e5 ]]; then index=$folder/e5_Flat.index; fi
elif [[ $retriever == e5 ]]; then
  options=(--encoder=intfloat/e5-base-v2)
fi

mrsearch index "$corpus" "--search=$index" "${options[@]}"
# A flat index is read whole for each batch, so batches are large.
exec mrsearch serve "--search=$index" "--host=$address" "--port=$port" --batch-size=512
