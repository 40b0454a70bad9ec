# shellcheck shell=bash
# The two routes to a slice. Each has create, look, delete and ssh. A look sets `hosts`, `detail` (Google's word for the
# state, and its reason for a failure), `hopeless`, and `slice`: absent, pending, ready, unhealthy, broken or deleting.
# shellcheck source=hosts.sh
source "$(dirname "${BASH_SOURCE[0]}")/hosts.sh"

route=queued tpu="" spot=false image="" slice="" detail="" initiator="" host_count=1
hopeless=false # the same request would fail again
granted=false  # the same request has been met before
oldest_bulk_gcloud=562
scopes=--scopes=https://www.googleapis.com/auth/cloud-platform # the bucket is written with the machine's own account

# Sets what both routes need to know of --tpu.
describe_tpu() {
  require --tpu "$tpu" '(v4|v5e|v5litepod|v5p|v6e)-[1-9][0-9]{0,4}' "v4-N, v5e-N, v5p-N or v6e-N"
  local family=${tpu%-*} size=${tpu#*-}
  accelerator=$tpu
  case $family in
    v4) runtime='tpu-ubuntu2204-base' ;;
    v5e | v5litepod) runtime=v2-alpha-tpuv5-lite accelerator=v5litepod-$size ;;
    v5p) runtime=v2-alpha-tpuv5 machine_type=ct5p-hightpu-4t ;;
    v6e) runtime=v2-alpha-tpuv6e machine_type=ct6e-standard-4t ;;
  esac
  # A host has four chips. The names of v4 and v5p count cores, two to a chip.
  if ((size > 8)); then
    if [[ $family == v4 || $family == v5p ]]; then host_count=$((size / 8)); else host_count=$((size / 4)); fi
  fi
  if [[ $route == queued ]]; then return; fi
  case $tpu in
    v5p-8) ;;
    v5p-16) topology=2x2x2 ;;
    v5p-32) topology=2x2x4 ;;
    v5p-64) topology=2x4x4 ;;
    v5p-128) topology=4x4x4 ;;
    v5p-256) topology=4x4x8 ;;
    v5p-512) topology=4x8x8 ;;
    v6e-1 | v6e-4 | v6e-8) machine_type=ct6e-standard-${size}t ;;
    v6e-16) topology=4x4 ;;
    v6e-32) topology=4x8 ;;
    v6e-64) topology=8x8 ;;
    v6e-128) topology=8x16 ;;
    v6e-256) topology=16x16 ;;
    *) fail "--route=mig has v5p-8 to v5p-512 and v6e-1 to v6e-256, but no $tpu: try --route=queued" ;;
  esac
}

# note_failure 'CODE MESSAGE'. A queued resource has the numbers of google.rpc.Code, and a group has names.
note_failure() {
  local code message
  read -r code message <<<"${1//[[:cntrl:]]/ }"
  if [[ -z $code ]]; then return; fi
  detail+="; Google says: $message [code $code]"
  case $code in
    # A bad argument, no such thing, no permission, an unmet condition, out of range, unsupported, no credentials.
    3 | 5 | 7 | 9 | 11 | 12 | 16) hopeless=true ;;
    INVALID* | *NOT_FOUND | PERMISSION* | *ACCESS_DENIED | CONDITION_NOT_MET | UNSUPPORTED*) hopeless=true ;;
    # 8 also means that the zone is full, which passes. So does a quota that the last slice still holds.
    8 | QUOTA_EXCEEDED) if [[ $message == *[Qq]uota* ]] && ! $granted; then hopeless=true; fi ;;
  esac
}

queued_create() {
  local flags=("--accelerator-type=$accelerator" "--runtime-version=${image:-$runtime}" "--network=$network")
  if [[ -n $subnet ]]; then flags+=("--subnetwork=$subnet"); fi
  if $spot; then flags+=(--spot); fi
  compute tpus queued-resources create "$name" "--zone=$zone" "--node-id=$name" "${flags[@]}" "--tags=$slice_tag" \
    "$scopes" "${create_flags[@]}" >&2
}

queued_look() {
  local row addresses health
  row=$(row_of "$name" tpus queued-resources list "--zone=$zone" \
    '--format=value(name.basename(),state.state,state.stateInitiator)') || return
  read -r _ detail initiator <<<"$row"
  if $dry_run; then detail=ACTIVE; fi
  case $detail in
    "") if [[ -z $row ]]; then slice=absent; else slice=pending; fi ;;
    FAILED)
      slice=broken
      note_failure "$(compute tpus queued-resources describe "$name" "--zone=$zone" \
        '--format=value(state.failedData.error.code,state.failedData.error.message)')"
      ;;
    SUSPENDED) slice=broken ;;
    DELETING) slice=deleting ;;
    ACTIVE)
      row=$(compute tpus tpu-vm describe "$name" "--zone=$zone" \
        '--format=value(state,health,networkEndpoints[].ipAddress)') || return
      IFS='|' read -r detail health addresses <<<"${row//$'\t'/|}" # a healthy node may leave `health` empty
      IFS=';' read -ra hosts <<<"$addresses"
      case $detail:$health in
        READY:TIMEOUT | READY:UNHEALTHY_MAINTENANCE) slice=unhealthy detail=$health ;;
        READY:*) slice=ready ;;
        PREEMPTED:* | TERMINATED:* | STOPPED:* | UNKNOWN:*) slice=broken ;;
        *) slice=pending ;;
      esac
      ;;
    *) slice=pending ;; # SUSPENDING too, in which it cannot be deleted yet
  esac
}

queued_delete() { delete_if_present "$name" 'tpus queued-resources' "--zone=$zone" "--zone=$zone" --force; }

# One connection for each host, not --worker=all, so that each has its own input and exit code.
queued_ssh() {
  compute tpus tpu-vm ssh "$name" "--zone=$zone" "--worker=$1" "${connect_flags[@]}" "${ssh_flags[@]}" "--command=$2"
}

# Older releases lack --target-size-policy-mode, and would say so only after the template and the policy are made.
check_gcloud_for_bulk() {
  local version
  version=$(gcloud version 2>/dev/null | sed -n 's/^Google Cloud SDK \([0-9][0-9]*\)\..*/\1/p') || true
  [[ -z $version ]] || ((version >= oldest_bulk_gcloud)) ||
    fail "--route=mig needs gcloud $oldest_bulk_gcloud or newer for several hosts, and this is $version: update it"
}

mig_create() {
  local part=$name-mrsearch machines=() group=()
  mig_delete_parts || return # of an attempt that failed half way, perhaps with other settings
  if [[ -n $subnet ]]; then machines+=("--subnet=$subnet" "--region=$region"); fi
  if $spot; then machines+=(--provisioning-model=SPOT --instance-termination-action=STOP); fi
  compute instance-templates create "$part" "--machine-type=$machine_type" --maintenance-policy=TERMINATE \
    --image-project=ubuntu-os-accelerator-images "--image-family=${image:-ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e}" \
    --boot-disk-size=200GB "--network=$network" "--tags=$slice_tag" "$scopes" "${machines[@]}" \
    "${create_flags[@]}" >&2 || return
  if ((host_count > 1)); then
    compute resource-policies create workload-policy "$part" "--region=$region" --type=high-throughput \
      "--accelerator-topology=$topology" >&2 || return
    group=(--target-size-policy-mode=bulk "--workload-policy=projects/$project/regions/$region/resourcePolicies/$part")
  fi
  compute instance-groups managed create "$name" "--zone=$zone" "--size=$host_count" "--template=$part" \
    --default-action-on-vm-failure=do-nothing "${group[@]}" >&2
}

mig_look() {
  local row size instance status failure running=0 starting=0
  local bulk='status.bulkInstanceOperation.lastProgressCheck.error.errors[0]' # of machines that are made all at once
  row=$(row_of "$name" instance-groups managed list "--zones=$zone" \
    "--format=value(name,targetSize,$bulk.code,$bulk.message)") || return
  if [[ -z $row ]] && ! $dry_run; then
    slice=absent
    return
  fi
  read -r _ size failure <<<"$row"
  row=$(compute instance-groups managed list-instances "$name" "--zone=$zone" \
    '--format=value(instance.basename(),currentAction,instanceStatus)' | sort) || return
  slice=pending
  while read -r instance status; do
    if [[ -z $instance ]]; then continue; fi
    hosts+=("$instance")
    case $status in
      DELETING*) slice=deleting ;;
      *RUNNING) running=$((running + 1)) ;;
      *PROVISIONING | *STAGING) starting=$((starting + 1)) ;;
      *STOPPING | *STOPPED | *TERMINATED | *SUSPENDED) if [[ $slice != deleting ]]; then slice=broken; fi ;;
    esac
  done <<<"$row"
  detail="$running of ${size:-0} hosts are running"
  if [[ $slice == pending ]] && ((running > 0 && running == ${size:-0})); then slice=ready; fi
  # A group tries for ever, and keeps its old errors. They matter only while a machine is missing.
  if [[ $slice == pending ]] && ((running + starting < ${size:-1})); then
    [[ -n $failure ]] || failure=$(compute instance-groups managed list-errors "$name" "--zone=$zone" \
      '--sort-by=~timestamp' --limit=1 '--format=value(error.code,error.message)') || true
    note_failure "$failure"
    if $hopeless; then slice=broken; fi
  fi
}

mig_delete_parts() {
  delete_if_present "$name-mrsearch" instance-templates "" &&
    delete_if_present "$name-mrsearch" resource-policies "--filter=region:$region" "--region=$region"
}

mig_delete() { delete_if_present "$name" 'instance-groups managed' "--zones=$zone" "--zone=$zone" && mig_delete_parts; }

mig_ssh() { ssh_to_instance "${hosts[$1]}" "$2"; }

suspended_by_user() { [[ $detail == SUSPEND* && $initiator == USER ]]; } # as on its way to being deleted

ssh_to() { "${route}_ssh" "$@"; }

look() {
  hosts=() detail="" hopeless=false
  "${route}_look" || return
  if $dry_run; then
    slice=ready
    [[ -n $tpu ]] || comment "as for one host; --tpu shows them all"
    while ((${#hosts[@]} < host_count)); do hosts+=("HOST_${#hosts[@]}"); done
  fi
}

# JAX finds its peers by itself on the queued route. Google does not promise that for an instance group.
start_on_slice() {
  if [[ $route == mig ]]; then coordinator=$(internal_address "${hosts[0]}"):8482 || return; fi
  start_job
}
