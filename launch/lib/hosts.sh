# shellcheck shell=bash
# Installs, starts, watches and stops a job on every host. The caller fills `hosts` and `job`, and defines
# `ssh_to INDEX COMMAND`. The other end is on_host.sh.
# shellcheck source=common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
hosts=() job=() states=() coordinator=""
variables=(HF_TOKEN) # names of those that reach the job, if they are set
agent=.mrsearch/on_host.sh
max_connections=16 # each is a gcloud process
max_archive_mib=100

# on_each FUNCTION ARGUMENT...: calls `FUNCTION INDEX ARGUMENT...` for all hosts at once, and keeps what it prints.
on_each() {
  local function=$1 index
  shift
  for index in "${!hosts[@]}"; do
    if $dry_run; then
      "$function" "$index" "$@"
      continue
    fi
    rm -f "$scratch/$index.ok"
    { "$function" "$index" "$@" && touch "$scratch/$index.ok"; } \
      </dev/null >"$scratch/$index.out" 2>"$scratch/$index.err" &
    if (((index + 1) % max_connections == 0)); then wait; fi
  done
  wait
}

# Shows the last words of each host on which on_each failed, and fails if there is one.
all_succeeded() {
  local index result=0
  if $dry_run; then return; fi
  for index in "${!hosts[@]}"; do
    if [[ ! -e $scratch/$index.ok ]]; then
      cat "$scratch/$index.out" "$scratch/$index.err" | tail -n 20 | sed "s/^/host $index: /" >&2
      result=1
    fi
  done
  return $result
}

tell() {
  local index=$1
  shift
  ssh_to "$index" "if [ -e $agent ]; then bash $agent $(quote "$@"); else echo not-installed; fi"
}

job_id() { printf '%s\0' "${job[@]}" | cksum | awk '{print $1}'; }

# Fills `states` with a line for each host: unreachable, not-installed, idle, or, followed by the job's id, running,
# finished, failed:CODE, stopped or lost.
read_states() {
  local index
  states=()
  on_each tell state
  if $dry_run; then return; fi
  for index in "${!hosts[@]}"; do
    states+=(unreachable)
    if [[ -e $scratch/$index.ok ]]; then states[index]=$(tail -n 1 "$scratch/$index.out"); fi # after any greeting
  done
}

# How much the job had printed on each host that runs it, as of read_states.
amounts_written() {
  local index
  for index in "${!hosts[@]}"; do sed -n '/^written /p' "$scratch/$index.out"; done
}

# count PATTERN: how many hosts have a state that begins so.
count() { printf '%s\n' "${states[@]}" | grep -cE "^($1)( |\$)" || true; }
any() { [[ $(count "$1") != 0 ]]; }
all() { [[ $(count "$1") == "${#hosts[@]}" ]]; }

print_states() {
  local index
  for index in "${!states[@]}"; do echo "host $index (${hosts[index]}): ${states[index]% *}"; done
}

files_to_send() {
  if [[ -e .git ]]; then
    git ls-files -z --cached --others --exclude-standard
  else
    find pyproject.toml README.md requirements*.txt mrsearch_jax configs launch -type f ! -name '*.pyc' -print0
  fi | while IFS= read -r -d '' file; do
    if [[ -f $file ]]; then printf './%s\0' "$file"; fi
  done
}

# Packs once, so that a slice that is made again gets the same code.
pack_checkout() {
  if $dry_run || [[ -e $scratch/checkout.tgz ]]; then return; fi
  local limit=$((max_archive_mib << 20)) packed=true
  (cd "$checkout" && files_to_send | COPYFILE_DISABLE=1 tar -chzf - --null -T -) |
    head -c $limit >"$scratch/checkout.tgz" || packed=false
  (($(wc -c <"$scratch/checkout.tgz") < limit)) ||
    fail "$checkout packs to over $max_archive_mib MiB: move data out of it, or have git ignore it"
  $packed || fail "cannot pack $checkout"
}

# A new machine takes a minute or two to accept connections.
reach() {
  local attempt
  for attempt in 1 2 3 4 5 6 7 8 9 10; do
    if ssh_to "$1" true </dev/null; then return; fi
    if ((attempt < 10)); then sleep "$poll"; fi
  done
  return 1
}

install_on() {
  local folder=.mrsearch/incoming
  local command="rm -rf $folder && mkdir -p $folder && tar -xzf - -C $folder"
  command+=" && bash $folder/launch/lib/on_host.sh install $2"
  if $dry_run; then ssh_to "$1" "$command"; else reach "$1" && ssh_to "$1" "$command" <"$scratch/checkout.tgz"; fi
}

# install_hosts EXTRA
install_hosts() {
  pack_checkout
  $dry_run || say "installing on ${#hosts[@]} host(s)"
  # Alone at first: gcloud may have to make and publish an SSH key.
  reach 0 >&2 || return
  comment "standard input: $checkout, as a .tar.gz"
  on_each install_on "$1"
  all_succeeded
}

is_set() { printenv "$1" >/dev/null; }

# Values travel on standard input, since other users can read a command line. The last record shows that none was lost.
environment_of() {
  local variable
  for variable in "${variables[@]}"; do
    if is_set "$variable"; then printf '%s=%s\0' "$variable" "${!variable}"; fi
  done
  if [[ -n $coordinator ]]; then
    printf '%s\0' "MRSEARCH_COORDINATOR=$coordinator" "MRSEARCH_HOSTS=${#hosts[@]}" "MRSEARCH_HOST=$1"
  fi
  printf 'end\0'
}

start_on() {
  local command variable sent=""
  command="bash $agent start $(job_id) $(quote "${job[@]}")"
  if $dry_run; then
    for variable in "${variables[@]}"; do
      if is_set "$variable"; then sent+=" $variable"; fi
    done
    sent+=${coordinator:+ MRSEARCH_COORDINATOR=$coordinator MRSEARCH_HOSTS=${#hosts[@]} MRSEARCH_HOST=$1}
    comment "standard input, the job's variables:${sent:- none}"
    ssh_to "$1" "$command"
  else
    environment_of "$1" | ssh_to "$1" "$command"
  fi
}

start_job() {
  on_each start_on
  if all_succeeded; then return; fi
  say "the job did not start on every host; stopping it on the others"
  stop_job TERM 60 || stop_job KILL 60 || true
  return 1
}

# stop_job SIGNAL SECONDS: fails unless the job is known to have ended on every host by then.
stop_job() {
  local deadline=$((SECONDS + $2)) pause=$poll
  if ((10#${poll%.*} > 5)); then pause=5; fi
  on_each tell signal "$1"
  all_succeeded || return
  while read_states && any running; do
    ((SECONDS < deadline)) || return
    sleep "$pause"
  done
  ! any unreachable
}

stop_command() {
  local signal=TERM
  if $force; then signal=KILL; fi
  stop_job $signal "$wait" || fail "the job may still be running; see status, or use --force"
  print_states
}

logs_command() { tell "$1" logs "$lines" "$follow" </dev/null; }
