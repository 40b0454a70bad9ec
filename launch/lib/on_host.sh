#!/usr/bin/env bash
# The part that runs on a host, which is Linux. mrsearch_jax/cloud/hosts.py calls it over SSH.
set -euo pipefail

state=$HOME/.mrsearch
checkout=$HOME/mrsearch-jax
venv=$state/venv
log=$state/job.log
uv_version=0.13.15
python_version=3.13 # the JAX that is pinned for 3.11 cannot keep a program with callbacks in its compilation cache

fail() {
  echo "$1" >&2
  exit 1
}

# `do_watch` holds the lock while a job runs. Unlike a process id, a lock cannot outlast a reboot.
is_running() { ! flock --nonblock --shared 8 8>>"$state/lock"; }

take_lock() {
  ! is_running || fail "a job is running here: stop it first"
  exec 9>"$state/lock"
  flock --wait 10 9
}

# The job has a session of its own, which also holds the children of a script.
job_processes() { ps -o pid=,stat= --sid "$(cat "$state/session")" | awk '$2 !~ /^Z/ {print $1}' || true; }
signal_job() { job_processes | xargs -r kill "-$1" 2>/dev/null || true; }

# Installs the package with its pins, and with EXTRA[,EXTRA...] or none.
do_extras() {
  local project=".[$1]"
  local pins=()
  cd "$checkout"
  if [[ $1 == none ]]; then project=.; fi
  if [[ $1 == *dense* ]]; then mapfile -t pins < <(grep -E '^(faiss-cpu|sentence-transformers|torch)==' requirements-dev.txt); fi
  if [[ $1 == *alfworld* ]]; then
    mapfile -t -O "${#pins[@]}" pins < <(grep -E '^(alfworld|textworld)==' requirements-dev.txt)
    if ! command -v cmake >/dev/null || ! command -v g++ >/dev/null; then # its planner is built from source
      sudo apt-get update -qq
      sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq build-essential cmake
    fi
  fi
  "$state/uv/uv" pip install --python "$venv/bin/python" -r requirements.txt -e "$project" "${pins[@]}"
}

# Replaces the checkout with the incoming one, and installs it.
do_install() {
  ! is_running || fail "a job is running here: stop it first"
  rm -f "$state/on_host.sh" # it is there only if the installation is whole
  mkdir -p "$checkout"
  cd "$checkout"
  # Files that jobs wrote stay; those of the last installation go.
  if [[ -e $state/files ]]; then xargs -0 rm -f <"$state/files"; fi
  (cd "$state/incoming" && find . -type f -print0) >"$state/files"
  cp -a "$state/incoming/." .

  # Otherwise systemd deletes the user's files in /dev/shm, such as wiki-18, whenever no job or login of theirs is left.
  sudo loginctl enable-linger "$(id -un)"

  # uv brings its own Python, since the image's may be too old.
  if [[ ! -x $state/uv/uv ]]; then
    curl --fail --silent --show-error --location --retry 5 "https://astral.sh/uv/$uv_version/install.sh" |
      UV_UNMANAGED_INSTALL=$state/uv sh
  fi
  [[ -x $venv/bin/python ]] || "$state/uv/uv" venv --clear --python "$python_version" "$venv"
  do_extras "$1"
  cp launch/lib/on_host.sh "$state/on_host.sh"
}

# Starts a job that outlives the connection. Its variables come on standard input.
do_start() {
  local id=$1
  local record=""
  local records=()
  shift
  while IFS= read -r -d '' record && [[ $record != end ]]; do records+=("$record"); done
  [[ $record == end ]] || fail "the job's variables were cut short"
  take_lock
  rm -f "$state"/{session,code,stopped}
  echo "$id" >"$state/id"
  printf '== %s started: %s\n' "$(date -u +%FT%TZ)" "$*" >>"$log"
  (
    cd "$checkout"
    export PYTHONUNBUFFERED=1
    set -- "$BASH" "$state/on_host.sh" watch "$@"
    for record in "${records[@]}"; do export "${record?}"; done
    exec setsid "$@"
  ) </dev/null >>"$log" 2>&1 &
  exec 9>&-
  until [[ -s $state/session ]]; do
    is_running || [[ -s $state/session ]] || fail "the job did not start: $(tail -n 5 "$log")"
    sleep 0.05
  done
}

# Runs the job, and records how it ended.
do_watch() {
  local code=0
  # shellcheck disable=SC2016 # for the inner shell
  PATH=$venv/bin:$PATH setsid --wait bash -c 'echo $$ >~/.mrsearch/session && exec -- "$@"' job "$@" 9>&- || code=$?
  # A script dies of SIGTERM at once, while its trainer is still saving: wait for that, and do not signal it twice.
  [[ -e $state/stopped ]] || signal_job TERM
  while [[ -n $(job_processes) ]]; do sleep 0.2; done
  echo "== $(date -u +%FT%TZ) ended with exit code $code"
  echo "$code" >"$state/code"
}

# Prints a word for the job's state, and the job's id.
do_state() {
  local word
  if [[ ! -e $state/id ]]; then
    echo idle
    return
  elif is_running; then
    word=running
    # The runtime's own lines, such as "W0102 03:04:05.678 ...", go on while a job hangs.
    echo "written $(LC_ALL=C grep -avE '^([IWEF][0-9]{4} |[0-9-]{10} [0-9:.]+: [IWEF] )' "$log" | wc -c)"
  elif [[ -e $state/stopped ]]; then
    word=stopped
  elif [[ -s $state/code ]]; then
    word=failed:$(cat "$state/code")
  else
    word=lost
  fi
  echo "${word/%failed:0/finished} $(cat "$state/id")"
}

do_signal() {
  if ! is_running || [[ $1 == TERM && -e $state/stopped ]]; then return; fi
  touch "$state/stopped"
  signal_job "$1"
}

do_logs() {
  [[ -e $log ]] || fail "no job has been started here"
  if [[ $2 == false ]]; then exec tail -n "$1" "$log"; fi
  flock --shared 8 8>>"$state/lock" </dev/null >/dev/null 2>&1 & # ends with the job
  tail -n "$1" --follow --sleep-interval=0.2 --pid=$! "$log"
}

do_listening() { if (: <>"/dev/tcp/$1/$2") 2>/dev/null; then echo yes; else echo no; fi; }

"do_$1" "${@:2}"
