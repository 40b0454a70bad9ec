#!/usr/bin/env bash
# Runs one OpenSearch node on loopback, in the foreground. The first use installs it from conda-forge.
set -euo pipefail

version=3.5.0
usage="usage: $0 [--install-only] [--dry-run] [--port=9200] [--data=DIR] [--heap=1g] [-ESETTING=VALUE ...]
The server is installed under \$MRSEARCH_SERVER_CACHE (default: ~/.cache/mrsearch; for root, /var/cache/mrsearch).
Indexes are kept in --data (default: node-PORT in that folder)."

fail() {
  echo "search_server.sh: $1" >&2
  exit 1
}

port=9200 data="" heap=1g install_only=false dry_run=false settings=()
for argument in "$@"; do
  case $argument in
    --install-only) install_only=true ;;
    --dry-run) dry_run=true ;;
    --port=*) port=${argument#*=} ;;
    --data=*) data=${argument#*=} ;;
    --heap=*) heap=${argument#*=} ;;
    -E*=*) settings+=("$argument") ;;
    -h | --help) echo "$usage" && exit ;;
    *) fail "unknown argument $argument"$'\n'"$usage" ;;
  esac
done
[[ $port =~ ^[1-9][0-9]{0,4}$ && $port -le 65535 ]] || fail "--port must be from 1 to 65535, not $port"
[[ $heap =~ ^[1-9][0-9]*[mg]$ ]] || fail "--heap must be like 512m or 8g, not $heap"

absolute() { if [[ $1 == /* ]]; then echo "$1"; else echo "$PWD/$1"; fi; }

show() {
  printf '%q ' "$@"
  echo
}

# OpenSearch refuses to run as root, and the user that runs it instead cannot enter root's home.
as_server=(env) cache=${MRSEARCH_SERVER_CACHE:-}
if [[ $(id -u) == 0 ]]; then
  as_server=(setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups env)
  cache=${cache:-/var/cache/mrsearch}
fi
cache=$(absolute "${cache:-${XDG_CACHE_HOME:-$HOME/.cache}/mrsearch}")
prefix=$cache/opensearch-$version
home=$prefix/libexec/opensearch
data=${data/#\~\//$HOME/} # the shell leaves it in --data=~/DIR
data=$(absolute "${data:-$cache/node-$port}")
node=$data/opensearch # only this folder is ours to change

install=(micromamba create --quiet --yes --prefix "$prefix" --override-channels -c conda-forge "opensearch=$version")
serve=("${as_server[@]}" OPENSEARCH_JAVA_HOME="$prefix/lib/jvm" OPENSEARCH_PATH_CONF="$node/config"
  OPENSEARCH_TMPDIR="$node/tmp" OPENSEARCH_JAVA_OPTS="-Xms$heap -Xmx$heap ${OPENSEARCH_JAVA_OPTS:-}"
  "$prefix/bin/opensearch" -Epath.data="$node/data" -Epath.logs="$node/logs" ${settings[@]+"${settings[@]}"})
if $dry_run; then
  [[ -e $prefix/installed ]] || show "${install[@]}"
  if ! $install_only; then
    echo "# after writing the settings for 127.0.0.1:$port to $node/config"
    show "${serve[@]}"
  fi
  exit
fi
[[ $OSTYPE == linux* ]] || fail "the server needs Linux"

if [[ ! -e $prefix/installed ]]; then
  command -v micromamba >/dev/null || fail "installing OpenSearch needs micromamba on the PATH"
  mkdir -p "$cache"
  (
    flock 9 # several nodes may start at once
    if [[ ! -e $prefix/installed ]]; then
      rm -rf "$prefix"
      "${install[@]}"
      mkdir -p "$home/plugins"
      touch "$prefix/installed"
    fi
  ) 9>"$cache/install.lock"
fi
if $install_only; then exit; fi

mkdir -p "$node"/{config,logs,tmp}
cp "$home/config/log4j2.properties" "$node/config/"
# Without the options that write into the installation, which the nodes share.
grep -vE 'logs/|HeapDump' "$home/config/jvm.options" >"$node/config/jvm.options"
cat >"$node/config/opensearch.yml" <<YAML
discovery.type: single-node
network.host: 127.0.0.1
http.port: $port
transport.port: 0
# The default limits are shares of the whole disk, and make a big, well-used one read-only.
cluster.routing.allocation.disk.watermark: {low: 3gb, high: 2gb, flood_stage: 1gb}
YAML
if [[ $(id -u) == 0 ]]; then chown -R nobody "$node"; fi
for folder in "$home" "$node"; do
  "${as_server[@]}" test -x "$folder" || fail "the user nobody, who runs the server for root, cannot enter $folder"
done

echo "Starting; search it with --search=es+http://127.0.0.1:$port/INDEX" >&2
cd "$node"
exec "${serve[@]}"
