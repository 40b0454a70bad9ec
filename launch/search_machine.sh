#!/usr/bin/env bash
# A Compute Engine machine that serves search to the slices of its network, and to nothing else.
# shellcheck source=lib/hosts.sh
source "$(dirname "$0")/lib/hosts.sh"

usage="usage: $0 COMMAND NAME [OPTION ...]

  create  make the machine NAME, fetch and index the corpus, serve it, and print the search spec; may be repeated
  status  show the state of the machine and the server
  logs    print the server's output
  stop    stop the server, but not the machine
  delete  delete the machine, its disk and its firewall rules

  --retriever=e5|bm25    flat E5 as in the paper (the default), or BM25, which is cheap
  --corpus=gs://...      default: wiki-18, from Hugging Face, with its published E5 vectors
  --machine-type=TYPE    default: n2-standard-64 for e5, n2-standard-8 for bm25
  --disk=GB              default: 300 for e5, 100 for bm25
  --port=8000"

retriever=e5 corpus=wiki-18 machine_type="" disk="" port=8000
for argument in "$@"; do
  case $argument in
    --retriever=*) retriever=${argument#*=} ;;
    --corpus=*) corpus=${argument#*=} ;;
    --machine-type=*) machine_type=${argument#*=} ;;
    --disk=*) disk=${argument#*=} ;;
    --port=*) port=${argument#*=} ;;
    *) common_option "$argument" ;;
  esac
done
check_common 'create|status|logs|stop|delete'
require --retriever "$retriever" 'e5|bm25' "e5 or bm25"
if [[ $retriever == e5 ]]; then
  extra=dense machine_type=${machine_type:-n2-standard-64} disk=${disk:-300}
else
  extra=none machine_type=${machine_type:-n2-standard-8} disk=${disk:-100}
fi
require --disk "$disk" '[1-9][0-9]{1,4}' "a number of gigabytes, from 10"
require --port "$port" '[1-9][0-9]{3,4}' "from 1024 to 65535"
((port >= 1024 && port <= 65535)) || fail "--port must be from 1024 to 65535, not '$port'"
[[ $corpus == wiki-18 || $corpus == gs://?* ]] || [[ $corpus != /* && -e $checkout/$corpus ]] ||
  fail "--corpus must be wiki-18, a gs:// path, or a path within the checkout, not '$corpus'"

hosts=("$name")
tag=$name-mrsearch
nothing="there is no machine $name in $zone of $project"

ssh_to() { ssh_to_instance "$name" "$2"; }

# Sets `status`, which is empty if there is no machine, and `tags`.
look() {
  local row
  row=$(row_of "$name" instances list "--zones=$zone" '--format=value(name,status,tags.items)') ||
    fail "cannot look up $name"
  read -r _ status tags <<<"$row"
  if [[ -n $status && ";$tags;" != *";$tag;"* ]]; then fail "$name is a machine that this script did not make"; fi
}

need_machine() {
  look
  if $dry_run; then return; fi
  [[ -n $status ]] || fail "$nothing"
  [[ $status == RUNNING ]] || fail "$name is $status; create starts it"
}

# add_rule SUFFIX FLAG...
add_rule() {
  local rule=$tag-$1 row
  shift
  row=$(row_of "$rule" firewall-rules list '--format=value(name,network.basename())')
  if [[ -z $row ]]; then
    compute firewall-rules create "$rule" "--network=$network" --direction=INGRESS "--target-tags=$tag" \
      --rules=tcp:1024-65535 "$@" >&2
  elif [[ ${row##*[[:space:]]} != "$network" ]]; then
    fail "the firewall rule $rule is for another network than $network: give that --network, or delete $name"
  fi
}

is_listening() { [[ $(tell 0 listening "$address" "$port" </dev/null 2>/dev/null | tail -n 1) == yes ]]; }

create() {
  local deadline=$((SECONDS + wait)) flags=() missed=0
  look
  pack_checkout
  # The server has no authentication, and traffic to the external address is delivered to the internal one. So these
  # come first, and outrank the usual priority of 1000. They cover any --port.
  add_rule deny --action=DENY --priority=101 --source-ranges=0.0.0.0/0
  add_rule allow --action=ALLOW --priority=100 "--source-tags=$slice_tag"
  if [[ -z $status ]]; then
    if [[ -n $subnet ]]; then flags=("--subnet=$subnet"); fi
    compute instances create "$name" "--zone=$zone" "--machine-type=$machine_type" --image-project=ubuntu-os-cloud \
      --image-family=ubuntu-2204-lts "--boot-disk-size=${disk}GB" --boot-disk-type=pd-ssd "--network=$network" \
      "--tags=$tag" "${flags[@]}" "${create_flags[@]}" >&2
  elif [[ $status == TERMINATED ]]; then
    compute instances start "$name" "--zone=$zone" >&2
  fi
  address=$(internal_address "$name")
  job=(bash launch/lib/retriever.sh "$retriever" "$corpus" "$address" "$port")
  reach 0 >&2 || fail "cannot reach $name"
  read_states
  if ! any running; then
    install_hosts $extra || fail "the installation failed"
    start_job || fail "could not start the server"
  elif ! any "running $(job_id)"; then
    fail "$name is serving with other options: stop it first"
  fi
  $dry_run || say "waiting for the download and the index; see logs --follow"
  until is_listening || $dry_run; do
    read_states
    if any unreachable; then
      ((++missed < 10)) || all_succeeded || fail "cannot reach $name; create waits for it again"
    elif any running; then
      missed=0
    else
      tell 0 logs 30 false </dev/null >&2 || true
      fail "the server ended before it was ready (${states[0]% *}); $name is kept, and billed, until you delete it"
    fi
    ((SECONDS < deadline)) || fail "the server is not ready after $wait seconds; create waits for it again"
    sleep "$poll"
  done
  if $dry_run; then comment "prints http://$address:$port/retrieve"; else echo "http://$address:$port/retrieve"; fi
}

case $action in
  create) create ;;
  status)
    need_machine
    read_states
    print_states
    all_succeeded
    address=$(internal_address "$name")
    if is_listening; then
      echo "serving http://$address:$port/retrieve"
    elif ! $dry_run; then
      echo "not serving on port $port"
    fi
    ;;
  logs)
    need_machine
    logs_command 0
    ;;
  stop)
    need_machine
    stop_command
    ;;
  delete)
    look
    deleted=false
    delete_if_present "$name" instances "--zones=$zone" "--zone=$zone" || fail "could not delete $name"
    # Rules belong to the project, not the zone. Without them, a machine of this name elsewhere would lie open.
    elsewhere=$(row_of "$name" instances list '--format=value(name,zone.basename())')
    if [[ -z $elsewhere ]]; then
      delete_if_present "$tag-allow" firewall-rules ""
      delete_if_present "$tag-deny" firewall-rules ""
    fi
    $deleted || fail "$nothing; nothing was deleted"
    ;;
esac
