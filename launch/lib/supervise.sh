# shellcheck shell=bash
# Sees a job through to its end. The hosts keep all state, so a second supervisor can take over from a first.
# shellcheck source=slices.sh
source "$(dirname "${BASH_SOURCE[0]}")/slices.sh"

retries=20 stall=7200 recover=1200 delete_at_end=false
max_crashes=3 # on one slice; more point to the job, not to the machines
max_blind=15  # looks in a row that may fail

# conclude CODE MESSAGE: the job is known not to be running.
conclude() {
  say "$2"
  if $delete_at_end; then
    "${route}_delete" || fail "could not delete $name, which is still billed"
  else
    say "$name is kept, and billed, until you delete it"
  fi
  exit "$1"
}

retry() {
  ((used < retries)) || conclude 1 "$1; giving up after $retries retries"
  used=$((used + 1))
  say "$1; retry $used of $retries"
}

crashed() {
  crashes=$((crashes + 1))
  ((crashes < max_crashes)) || conclude 1 "$1, for the last of $max_crashes times on this slice; giving up"
  retry "$1"
  phase=launch
}

# Perhaps only our own network is down, so nothing is deleted for this.
cannot_see() {
  blind=$((blind + 1))
  ((blind < max_blind)) || fail "$1, $max_blind times in a row. The slice and job are left as they are: supervise again"
  say "$1"
}

show_failures() {
  local index shown=0
  print_states >&2
  for index in "${!states[@]}"; do
    if [[ ${states[index]} == $1* ]] && ((shown++ < 2)); then
      tell "$index" logs 30 false </dev/null 2>/dev/null | sed "s/^/host $index: /" >&2 || true
    fi
  done
}

# Only host 0 reports the steps, so output from any host counts.
has_stalled() {
  local now
  now=$(amounts_written)
  if [[ -z $now || $now != "$written" ]]; then written=$now progressed=$SECONDS; fi
  ((stall > 0 && SECONDS - progressed > stall))
}

end_job() { stop_job TERM 300 || stop_job KILL 60 || true; }

watch_job() {
  local verdict=crash
  if all finished; then
    conclude 0 "the job has finished"
  elif any stopped; then
    say "the job was stopped; $name is kept, and billed, until you delete it"
    exit 130
  elif all 'running|finished'; then
    suspect=false
    if has_stalled; then
      show_failures running
      end_job
      crashed "the job made no progress for $stall seconds (see --stall)"
    fi
  elif ! $suspect; then
    suspect=true # a preemption ends the job a little before the slice shows it
  else
    suspect=false
    # 1 is the trainer's error, 2 a bad flag, 126 and 127 a bad command. But a peer that vanished can cause any error.
    if any 'failed:(1|2|126|127)' && ! any 'lost|idle|not-installed|failed:(130|143)'; then verdict=error; fi
    if [[ $verdict == error ]] && any failed:1; then show_failures 'failed:1 '; else show_failures failed; fi
    end_job
    if [[ $verdict == error ]]; then conclude 1 "the job failed with an error, which a restart would not cure"; fi
    crashed "the job crashed or was interrupted"
  fi
}

tend_hosts() {
  if any unreachable; then
    all_succeeded || cannot_see "cannot reach every host"
    return
  fi
  blind=0
  if any running && [[ $(count running) != "$(count "running $id")" ]]; then
    fail "another job is running on $name: stop it first"
  elif [[ $phase == first ]] && any running; then
    say "the job is already running; watching it"
    phase=watch
  elif [[ $phase == watch ]]; then
    watch_job
  elif install_hosts tpu && start_on_slice; then
    say "the job has started"
    phase=watch suspect=false written=""
  else
    crashed "could not install and start the job"
  fi
}

replace_slice() {
  retry "$1"
  expected=false phase=launch
  "${route}_delete" || true # the next look tells
}

# Google's word alone does not end a job that still runs, and maintenance may give the slice back.
tend_unhealthy_hosts() {
  if all 'running|finished' || { [[ $phase == watch ]] && any stopped && ! any unreachable; }; then
    usable=$SECONDS
    tend_hosts
  elif ((SECONDS - usable >= recover)); then
    replace_slice "the slice has been unhealthy for $recover seconds (see --recover)"
  else
    crashes=0 # the job is not to blame
  fi
}

rehearse() {
  "${route}_create"
  comment "every $poll seconds, until the slice is ready:"
  look
  install_hosts tpu
  start_on_slice
  comment "every $poll seconds, until the job ends:"
  look
  read_states
  comment "after a preemption, and then again from the top, $retries times at most:"
  "${route}_delete"
}

supervise() {
  local id phase=first used=0 crashes=0 blind=0 suspect=false expected=false since=$SECONDS last=""
  local written="" progressed=$SECONDS usable=$SECONDS requested=false
  if $dry_run; then
    rehearse
    return
  fi
  id=$(job_id)
  pack_checkout
  while true; do
    if ! look; then
      [[ -n $last ]] || fail "cannot look up $name"
      cannot_see "cannot look up $name"
      sleep "$poll"
      continue
    fi
    if [[ $slice$detail != "$last" ]]; then say "$name is $slice${detail:+ ($detail)}"; fi
    last=$slice$detail
    if [[ $slice != ready ]]; then blind=0; fi
    if [[ $slice != pending && $slice != deleting ]]; then since=$SECONDS; fi
    if [[ $slice != unhealthy ]]; then usable=$SECONDS; fi
    # A preempted slice is still listed. So this was somebody's wish, and must not be undone.
    if $expected && { [[ $slice == absent || $slice == deleting ]] || suspended_by_user; }; then
      fail "$name was deleted by another command; not creating it again"
    fi
    case $slice in
      absent)
        if "${route}_create"; then
          expected=true requested=true crashes=0 phase=launch
        elif ((used == 0)); then
          fail "could not create $name"
        else
          retry "could not create $name"
        fi
        ;;
      pending | deleting)
        if [[ $slice == pending ]]; then expected=true; fi
        ((SECONDS - since <= wait)) || fail "$name is not ready after $wait seconds; the request stands until deleted"
        ;;
      broken)
        # A request from before may have had other options.
        if $hopeless && $requested; then
          delete_at_end=true
          conclude 1 "asking again would not cure that; deleting the request"
        fi
        replace_slice "the slice was preempted or has failed"
        ;;
      ready | unhealthy)
        expected=true granted=true
        read_states
        if [[ $slice == ready ]]; then tend_hosts; else tend_unhealthy_hosts; fi
        ;;
    esac
    sleep "$poll"
  done
}
