"""Where host 0 listens for the other hosts of a job."""

import ipaddress
import socket


def bind_address(host: str, port: int, hosts: int) -> str:
    """Returns the address on which host 0 listens, given the `host` and `port` that all `hosts` connect to.

    That is the same address, with one exception. On Debian and Ubuntu, /etc/hosts maps a machine's own name to
    loopback. Other machines know it by an address that it cannot look up, so it listens on all of its addresses.
    """
    name = host.strip("[]")
    if hosts > 1 and not _means_this_machine_everywhere(name):
        found = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)
        if all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found):
            return f"[::]:{port}"  # JAX's own default, which takes IPv4 too
    return f"{host}:{port}"


def _means_this_machine_everywhere(name: str) -> bool:
    """Returns whether the user has asked for loopback, so that all hosts are on one machine."""
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return "localhost" in name.lower().replace("-", ".").split(".")
