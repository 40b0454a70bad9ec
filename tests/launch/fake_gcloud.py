"""A stand-in for gcloud. It records calls, refuses unknown flags, and runs remote commands in a HOME for each host.

It keeps the cloud in $CLOUD: a JSON file for each resource, and a folder for each host.
"""

import json
import os
import sys

SSH = "--zone= --command= --ssh-flag= --internal-ip"
MACHINE = "--machine-type= --image-project= --image-family= --boot-disk-size= --network= --subnet= --tags= --scopes="
# Only what Google's reference lists. docs/launch.md says how each was checked.
FLAGS = {
    "tpus queued-resources create": "--zone= --node-id= --accelerator-type= --runtime-version= --network= "
    "--subnetwork= --spot --reserved --tags= --scopes= --service-account=",
    "tpus queued-resources list": "--zone=",
    "tpus queued-resources describe": "--zone=",
    "tpus queued-resources delete": "--zone= --force",
    "tpus tpu-vm describe": "--zone=",
    "tpus tpu-vm ssh": f"{SSH} --worker=",
    "ssh": SSH,
    "instance-templates create": f"{MACHINE} --maintenance-policy= --region= --provisioning-model= "
    "--instance-termination-action=",
    "instance-templates list": "",
    "instance-templates delete": "",
    "resource-policies create workload-policy": "--region= --type= --accelerator-topology=",
    "resource-policies list": "--filter=",
    "resource-policies delete": "--region=",
    "instance-groups managed create": "--zone= --size= --template= --default-action-on-vm-failure= "
    "--target-size-policy-mode= --workload-policy=",
    "instance-groups managed list": "--zones=",
    "instance-groups managed list-instances": "--zone=",
    "instance-groups managed list-errors": "--zone= --sort-by= --limit=",
    "instance-groups managed delete": "--zone=",
    "instances create": f"{MACHINE} --zone= --boot-disk-type=",
    "instances list": "--zones=",
    "instances describe": "--zone=",
    "instances start": "--zone=",
    "instances delete": "--zone=",
    "firewall-rules create": "--network= --direction= --target-tags= --rules= --action= --priority= --source-ranges= "
    "--source-tags=",
    "firewall-rules list": "",
    "firewall-rules delete": "",
}
QUEUED, GROUP = "tpus queued-resources", "instance-groups managed"
BULK_ERROR = "status.bulkInstanceOperation.lastProgressCheck.error.errors[0]"


def parse(words):
    """The command, the name of its resource, and its flags."""
    known = [command for command in FLAGS if words[: len(command.split()) + 1] == ["compute", *command.split()]]
    if not known:
        sys.exit(f"REFUSED: unknown command {words}")
    [command] = known
    rest = words[len(command.split()) + 1 :]
    name = None if command.endswith(" list") else rest.pop(0)
    flags = {}
    for word in rest:
        flag, equals, value = word.partition("=")
        if flag + equals not in f"{FLAGS[command]} --project= --quiet --format=".split() or (equals and not value):
            sys.exit(f"REFUSED: {command} does not take {word}")
        flags[flag[2:]] = value
    if not {"project", "quiet"} <= set(flags):
        sys.exit("REFUSED: the call depends on gcloud's settings, or may prompt")
    return command, name, flags


def path(kind, name):
    return f"{os.environ['CLOUD']}/{kind}.{name}.json"


def load(kind, name):
    try:
        with open(path(kind, name)) as file:  # noqa: PTH123 - importing pathlib would double the cost of a call
            return json.load(file)
    except FileNotFoundError:
        sys.exit(f"ERROR: {kind} {name} was not found")


def save(kind, name, resource):
    with open(path(kind, name), "w") as file:  # noqa: PTH123
        json.dump(resource, file)


def names(kind):
    return [entry.name.split(".")[1] for entry in os.scandir(os.environ["CLOUD"]) if entry.name.startswith(f"{kind}.")]


def upcoming(event):
    """Takes the next of the values that a test has lined up."""
    script = load("script", "all")
    if not script.get(event):
        return None
    value = script[event].pop(0)
    save("script", "all", script)
    return value


def show(flags, fields):
    print("\t".join(str(fields[field]) for field in flags["format"].removeprefix("value(")[:-1].split(",")))


def ssh(resource, index, command):
    home = f"{os.environ['CLOUD']}/host-{resource['serial']}-{index}"
    os.makedirs(home, exist_ok=True)  # noqa: PTH103
    if resource["status"] != "RUNNING" or os.access(f"{home}/unreachable", os.F_OK):
        print("ssh: Connection timed out", file=sys.stderr)
        sys.exit(255)
    os.chdir(home)
    # Once a user has no process left, systemd-logind empties their part of /dev/shm, unless they linger.
    if os.access(".mrsearch/code", os.F_OK) and os.access("shm", os.F_OK) and not os.access("lingering", os.F_OK):
        os.rename("shm", f"removed-{os.getpid()}")  # noqa: PTH104
    print("Welcome to Ubuntu", flush=True)
    os.execvpe("bash", ["bash", "-c", command], {"HOME": home, "PATH": os.environ["PATH"]})


def create(kind, name, flags):
    if name in names(kind):
        sys.exit(f"ERROR: {name} already exists")
    if kind == GROUP:
        load("instance-templates", flags["template"])
        if "workload-policy" in flags:
            load("resource-policies", flags["workload-policy"].split("/resourcePolicies/")[1])
    script = load("script", "all")
    script["serial"] += kind in (QUEUED, GROUP, "instances")
    save("script", "all", script)
    resource = flags | {"serial": script["serial"], "state": "ACTIVE", "status": "RUNNING"}
    save(kind, name, resource | ((kind in (QUEUED, GROUP) and upcoming("slices")) or {}))


def list_errors(group, flags):
    """A test gives `errors` as [code, message] pairs, oldest first."""
    errors = group.get("errors", [])[:: -1 if flags.get("sort-by") == "~timestamp" else 1]
    for code, message in errors[: int(flags.get("limit", len(errors)))]:
        show(flags, {"error.code": code, "error.message": message})


def list_all(kind, flags):
    for name in names(kind):
        resource = load(kind, name)
        if kind == QUEUED and (state := upcoming("states")):
            resource["state"] = state
            save(kind, name, resource)
        zone = resource.get("zone")
        if flags.get("zones", flags.get("zone", zone)) == zone:
            fields = {
                "name": f"projects/p/locations/{zone}/queuedResources/{name}" if kind == QUEUED else name,
                "name.basename()": name,
                "zone.basename()": zone,
                "state.state": resource["state"],
                "state.stateInitiator": resource.get("initiator", ""),
                "status": resource["status"],
                "targetSize": resource.get("size"),
                f"{BULK_ERROR}.code": resource.get("bulk_code", ""),
                f"{BULK_ERROR}.message": resource.get("bulk_message", ""),
                "tags.items": resource.get("tags", ""),
                "network.basename()": resource.get("network"),
            }
            show(flags, fields)


def main(words):
    if words == ["version"]:
        print(f"Google Cloud SDK {upcoming('version') or '562.0.0'}\nbq 2.1.29\ncore 2026.03.20")
        return
    with open(f"{os.environ['CLOUD']}/calls", "a") as file:  # noqa: PTH123
        file.write(json.dumps(words) + "\n")
    command, name, flags = parse(words)
    kind, _, verb = command.removesuffix(" workload-policy").rpartition(" ")
    if verb != "ssh" and (error := upcoming(command)):
        sys.exit(error)
    if command == "tpus tpu-vm ssh":
        ssh(load(QUEUED, name), int(flags["worker"]), flags["command"])
    elif command == "ssh":
        group, _, index = name.partition("--")
        ssh(load(GROUP if index else "instances", group), int(index or 0), flags["command"])
    elif command == "tpus tpu-vm describe":
        node = load(QUEUED, name)
        size = int(node["accelerator-type"].split("-")[1])
        addresses = ";".join(f"127.0.0.{1 + host}" for host in range(size // 8))
        show(flags, {"state": "READY", "health": node.get("health", ""), "networkEndpoints[].ipAddress": addresses})
    elif command == f"{QUEUED} describe":
        code, message = load(kind, name).get("errors", [("", "")])[-1]
        show(flags, {"state.failedData.error.code": code, "state.failedData.error.message": message})
    elif verb == "list-errors":
        list_errors(load(kind, name), flags)
    elif verb == "list-instances":
        group = load(kind, name)
        for index in reversed(range(int(group["size"]))):
            status = group["status"] if index == 0 else "RUNNING"
            show(flags, {"instance.basename()": f"{name}--{index}", "currentAction": "NONE", "instanceStatus": status})
    elif verb == "describe":
        show(flags, {"networkInterfaces[0].networkIP": "127.0.0.1"})
    elif verb == "create":
        create(kind, name, flags)
    elif verb == "list":
        list_all(kind, flags)
    elif verb == "start":
        save(kind, name, load(kind, name) | {"status": "RUNNING"})
    else:
        load(kind, name)
        if kind in ("instance-templates", "resource-policies") and names(GROUP):
            sys.exit(f"ERROR: {name} is in use")
        os.remove(path(kind, name))  # noqa: PTH107


if __name__ == "__main__":
    main(sys.argv[1:])
