#!/usr/bin/env bash
# The search machine's job: fetch, index and serve. Run again, it goes on from where it was.
# usage: retriever.sh e5|bm25 CORPUS|wiki-18 ADDRESS PORT
set -euo pipefail

retriever=$1 corpus=$2 address=$3 port=$4
folder=$HOME/search
index=$folder/$retriever options=()
mkdir -p "$folder"

download() { hf download "$@" --repo-type=dataset "--local-dir=$folder"; }

if [[ $corpus == wiki-18 ]]; then
  corpus=$folder/wiki-18.jsonl.gz
  [[ -e $corpus ]] || download PeterJinGo/wiki-18-corpus wiki-18.jsonl.gz
  if [[ $retriever == e5 ]]; then
    index=$folder/e5_Flat.index
    if [[ ! -e $index ]]; then
      download PeterJinGo/wiki-18-e5-index part_aa part_ab
      cat "$folder"/part_a{a,b} >"$index.partial"
      mv "$index.partial" "$index"
    fi
    rm -f "$folder"/part_a{a,b}
  fi
elif [[ $retriever == e5 ]]; then
  options=(--encoder=intfloat/e5-base-v2)
fi

mrsearch index "$corpus" "--search=$index" "${options[@]}"
# A flat index is read whole for each batch, so batches are large.
exec mrsearch serve "--search=$index" "--host=$address" "--port=$port" --batch-size=512
