# shellcheck shell=bash
# Options, quoting and calls to gcloud. All that runs on the user's machine keeps to bash 3.2, which macOS has. It takes
# an empty array for an unset one, hence no `set -u`.
# shellcheck disable=SC2034 # the scripts that source this file use its variables
set -eo pipefail

usage="" action="" name="" zone=$CLOUDSDK_COMPUTE_ZONE project=$CLOUDSDK_CORE_PROJECT network=default subnet=""
dry_run=false follow=false force=false lines=100 poll=60 wait=86400 create_flags=() connect_flags=()
slice_tag=mrsearch-slice # the network tag that a search machine admits
exec 3>&1                # a dry run prints here, also from inside $(...)

common_usage="  --zone=ZONE            default: \$CLOUDSDK_COMPUTE_ZONE
  --project=PROJECT      default: \$CLOUDSDK_CORE_PROJECT
  --network=NAME         default: default
  --subnet=NAME
  --create-flag=FLAG     one more flag for the gcloud command that describes the machines; may be repeated
  --internal-ip          connect to internal addresses, from inside the network
  --follow, --lines=100  for logs
  --force                for stop: SIGKILL, so nothing is saved
  --poll=60              seconds between looks
  --wait=86400           seconds to wait for machines, for a server or for a job to stop
  --dry-run              print the gcloud commands and call nothing
See docs/launch.md."

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

fail() {
  say "$*"
  exit 1
}

# Prints the arguments as one line that any POSIX shell reads back unchanged.
quote() {
  local LC_ALL=C word line="" mark="'"
  for word in "$@"; do
    case $word in
      "" | *[!A-Za-z0-9_./:=,@%+-]*)
        line+=" '"
        while [[ $word == *"$mark"* ]]; do
          line+="${word%%"$mark"*}'\\''"
          word=${word#*"$mark"}
        done
        line+="$word'"
        ;;
      *) line+=" $word" ;;
    esac
  done
  printf '%s' "${line# }"
}

# require WHAT VALUE PATTERN MEANING
require() {
  local LC_ALL=C pattern="^($3)\$"
  [[ $2 =~ $pattern ]] || fail "$1 must be $4, not '$2'"
}

common_option() {
  case $1 in
    -h | --help) printf '%s\n%s\n' "$usage" "$common_usage" && exit ;;
    --zone=*) zone=${1#*=} ;;
    --project=*) project=${1#*=} ;;
    --network=*) network=${1#*=} ;;
    --subnet=*) subnet=${1#*=} ;;
    --create-flag=*) create_flags+=("${1#*=}") ;;
    --internal-ip) connect_flags=(--internal-ip) ;;
    --follow) follow=true ;;
    --lines=*) lines=${1#*=} ;;
    --force) force=true ;;
    --poll=*) poll=${1#*=} ;;
    --wait=*) wait=${1#*=} ;;
    --dry-run) dry_run=true ;;
    -*) fail "unknown option ${1%%=*}; values are written --option=VALUE (see --help)" ;;
    *)
      [[ -z $name ]] || fail "unexpected argument '$1' (see --help)"
      if [[ -z $action ]]; then action=$1; else name=$1; fi
      ;;
  esac
}

# check_common 'ACTION|ACTION...'
check_common() {
  require "the command" "$action" "$1" "one of ${1//|/, }"
  require NAME "$name" '[a-z]([a-z0-9-]{0,38}[a-z0-9])?' "1 to 40 lower-case letters, digits and inner hyphens"
  require --zone "$zone" '[a-z]+-[a-z]+[0-9]+-[a-z0-9]+' "a zone such as us-east5-a"
  require --project "$project" '[a-z][a-z0-9.:-]*' "a project id"
  require --lines "$lines" '[0-9]{1,9}' "a whole number"
  require --wait "$wait" '0|[1-9][0-9]{0,8}' "a whole number of seconds"
  require --poll "$poll" '[0-9]{1,5}([.][0-9]+)?' "a number of seconds"
  region=${zone%-*}
  if $dry_run; then return; fi
  command -v gcloud >/dev/null || fail "gcloud is not on the PATH: install the Google Cloud CLI, or try --dry-run"
  scratch=$(mktemp -d "${TMPDIR:-/tmp}/mrsearch.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT
}

comment() { if $dry_run; then printf '# %s\n' "$*" >&3; fi; }

compute() {
  local call=(gcloud compute "$@" "--project=$project" --quiet)
  if $dry_run; then printf '%s\n' "$(quote "${call[@]}")" >&3; else "${call[@]}" 3>&-; fi
}

# row_of NAME LIST-COMMAND...: prints the row that begins with NAME, if there is one. Unlike `describe`, a list tells a
# thing that is absent from a call that failed.
row_of() {
  local wanted=$1
  shift
  compute "$@" | awk -v wanted="$wanted" '$1 == wanted'
}

# delete_if_present NAME 'GROUP' 'LIST FLAGS' DELETE-FLAG...: sets `deleted` if there was something to delete.
delete_if_present() {
  local target=$1 group scope row
  read -ra group <<<"$2"
  read -ra scope <<<"$3"
  shift 3
  row=$(row_of "$target" "${group[@]}" list "${scope[@]}" '--format=value(name.basename())') || return
  if [[ -n $row ]] || $dry_run; then
    comment "if that lists $target:"
    compute "${group[@]}" delete "$target" "$@" >&2 || return
    deleted=true
  fi
}

internal_address() {
  compute instances describe "$1" "--zone=$zone" '--format=value(networkInterfaces[0].networkIP)' || return
  if $dry_run; then echo INTERNAL_IP; fi
}

ssh_flags=(--ssh-flag=-oConnectTimeout=30 --ssh-flag=-oServerAliveInterval=30) # a preempted host just falls silent

ssh_to_instance() { compute ssh "$1" "--zone=$zone" "${connect_flags[@]}" "${ssh_flags[@]}" "--command=$2"; }
