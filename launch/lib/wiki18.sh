#!/usr/bin/env bash
# Downloads wiki-18 into FOLDER, and with `vectors` its published E5 index too. Run again, it goes on from where it was.
# usage: wiki18.sh FOLDER [vectors]
set -euo pipefail

folder=$1 index=$1/e5_Flat.index
mkdir -p "$folder"

download() { hf download "$@" --repo-type=dataset "--local-dir=$folder"; }

[[ -e $folder/wiki-18.jsonl.gz ]] || download PeterJinGo/wiki-18-corpus wiki-18.jsonl.gz
if [[ ${2-} == vectors && ! -e $index ]]; then
  download PeterJinGo/wiki-18-e5-index part_aa part_ab
  mv "$folder/part_aa" "$index.partial" # so that the vectors are never there twice
  cat "$folder/part_ab" >>"$index.partial"
  mv "$index.partial" "$index"
fi
rm -f "$folder/part_ab"
