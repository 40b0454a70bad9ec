#!/usr/bin/env bash
# From nothing to a job on every host of a Cloud TPU slice, and back.
# shellcheck source=lib/supervise.sh
source "$(dirname "$0")/lib/supervise.sh"

usage="usage: $0 COMMAND NAME [OPTION ...] [-- JOB ...]

  create     request the slice NAME, and wait for it
  install    put this checkout, Python and the pinned packages on every host
  start      run JOB on every host, in the checkout; it outlives the connection
  status     show the state of the slice, and of the job on each host
  logs       print the output of one host
  stop       send SIGTERM to the job, and wait while it saves
  supervise  create, install and start, and again after each preemption, until JOB ends
  delete     delete the slice and its disks

Every command accepts every option. Of these variables, the job gets those that are set: TFDS_DATA_DIR, HF_TOKEN,
MRSEARCH_ES_API_KEY, MRSEARCH_ES_USER, MRSEARCH_ES_PASSWORD.

  --tpu=TYPE             such as v5p-32, v6e-16, v5e-16 or v4-64; needed by create and supervise
  --route=queued|mig     queued resources (the default), or a Compute Engine managed instance group
  --spot                 cheaper, and may be preempted
  --image=NAME           another runtime version (queued) or image family (mig)
  --env=NAME             one more variable that the job gets from here; may be repeated
  --no-check             do not run 'mrsearch check' before a JOB that is mrsearch train, table or a table's script
  --host=0               for logs
  --retries=20           for supervise: new slices and restarts, in all
  --stall=7200           for supervise: restart a job that prints nothing for so many seconds; 0 never does
  --recover=1200         for supervise: seconds that an unhealthy slice gets before it is replaced
  --delete               for supervise: delete the slice once the job has finished or failed"

host=0 check=true
variables+=(TFDS_DATA_DIR MRSEARCH_ES_API_KEY MRSEARCH_ES_USER MRSEARCH_ES_PASSWORD)
while (($#)); do
  case $1 in
    --) job=("${@:2}") && break ;;
    --tpu=*) tpu=${1#*=} ;;
    --route=*) route=${1#*=} ;;
    --spot) spot=true ;;
    --image=*) image=${1#*=} ;;
    --env=*)
      # The message must not repeat what may be a secret.
      if ! [[ ${1#*=} =~ ^[A-Za-z_][A-Za-z0-9_]*$ ]] || ! is_set "${1#*=}"; then
        fail "--env takes the name of an exported variable, without its value"
      fi
      variables+=("${1#*=}")
      ;;
    --no-check) check=false ;;
    --host=*) host=${1#*=} ;;
    --retries=*) retries=${1#*=} ;;
    --stall=*) stall=${1#*=} ;;
    --recover=*) recover=${1#*=} ;;
    --delete) delete_at_end=true ;;
    *) common_option "$1" ;;
  esac
  shift
done
check_common 'create|install|start|status|logs|stop|supervise|delete'
require --route "$route" 'queued|mig' "queued or mig"
require --host "$host" '0|[1-9][0-9]{0,3}' "a host's number, from 0"
require --retries "$retries" '0|[1-9][0-9]{0,3}' "a whole number under 10,000"
require --stall "$stall" '0|[1-9][0-9]{0,8}' "a whole number of seconds"
require --recover "$recover" '0|[1-9][0-9]{0,8}' "a whole number of seconds"
if [[ -n $tpu || $action == create || $action == supervise ]]; then describe_tpu; fi
if [[ $action == start || $action == supervise ]]; then
  ((${#job[@]})) || fail "$action needs a job after --, such as: -- mrsearch train --config=C --workdir=gs://BUCKET/run"
  if [[ -n $TFDS_DATA_DIR && $TFDS_DATA_DIR != gs://* ]]; then
    say "warning: TFDS_DATA_DIR is no gs:// folder, so the hosts will look on their own disks"
  fi
elif ((${#job[@]})); then
  fail "only start and supervise take a job"
fi

# Puts `mrsearch check` before a job that trains, with those of its flags that decide what the devices must do.
check_first() {
  local word previous="" flags=()
  case "${job[*]:0:2} " in
    "mrsearch train "*) ;;
    "mrsearch table "* | launch/*table*.sh\ * | ./launch/*table*.sh\ *) ;;
    *) return 0 ;;
  esac
  for word in "${job[@]}"; do
    case $previous,$word in
      --config,* | --workdir,*) flags+=("$previous=$word") ;;
      *) if [[ $word =~ ^--(config[=.]|workdir=) ]]; then flags+=("$word"); fi ;;
    esac
    previous=$word
  done
  # shellcheck disable=SC2016 # for the host's shell
  job=(bash -c 'mrsearch check "${@:2:$1}" && exec "${@:$1+2}"' job "${#flags[@]}" ${flags[@]+"${flags[@]}"} "${job[@]}")
}
if $check && ((${#job[@]})); then check_first; fi

if [[ $route == mig && ($action == create || $action == supervise) ]] && ((host_count > 1)) && ! $dry_run; then
  check_gcloud_for_bulk
fi

nothing="there is no slice $name in $zone of $project with --route=$route"

need_slice() {
  look || fail "cannot look up $name"
  [[ $slice != absent ]] || fail "$nothing"
  case $slice in
    ready) ;;
    unhealthy) say "warning: $name is unhealthy ($detail), and may refuse connections" ;;
    *) fail "$name is $slice ($detail)" ;;
  esac
}

create() {
  local deadline=$((SECONDS + wait)) last=""
  if $dry_run; then slice=absent; else look || fail "cannot look up $name"; fi
  if [[ $slice == absent ]]; then
    "${route}_create" || fail "could not create $name"
  else
    say "$name exists already, and is left as it was made"
  fi
  while true; do
    look || fail "cannot look up $name; the request stands, and create waits for it again"
    if [[ $slice == ready ]]; then break; fi
    [[ $slice == pending || $slice == unhealthy ]] || fail "$name is $slice ($detail): delete it, and create it again"
    if [[ $detail != "$last" ]]; then say "waiting for $name ($detail)"; fi
    last=$detail
    ((SECONDS < deadline)) || fail "$name is not ready after $wait seconds; the request stands until deleted"
    sleep "$poll"
  done
  $dry_run || say "$name is ready, with ${#hosts[@]} host(s)"
}

case $action in
  create) create ;;
  install)
    need_slice
    install_hosts tpu || fail "the installation failed"
    ;;
  start)
    need_slice
    read_states
    all_succeeded || fail "cannot reach every host"
    ! any not-installed || fail "run install first"
    ! any running || fail "a job is running on $name: stop it first"
    start_on_slice || fail "could not start the job"
    $dry_run || say "the job has started on ${#hosts[@]} host(s); see status and logs"
    ;;
  status)
    look || fail "cannot look up $name"
    [[ $slice != absent ]] || fail "$nothing"
    $dry_run || echo "$name: $slice ($detail)"
    if [[ $slice == ready || $slice == unhealthy ]]; then
      read_states
      print_states
      all_succeeded
    fi
    ;;
  logs)
    need_slice
    $dry_run || ((host < ${#hosts[@]})) || fail "--host must be under ${#hosts[@]}, the number of hosts"
    hosts[host]=${hosts[host]:-HOST_$host}
    logs_command "$host"
    ;;
  stop)
    need_slice
    stop_command
    ;;
  supervise) supervise ;;
  delete)
    deleted=false
    "${route}_delete" || fail "could not delete all of $name"
    $deleted || fail "$nothing; nothing was deleted"
    ;;
esac
