"""Where host 0 listens, with a stand-in for its /etc/hosts."""

import socket

import pytest

from mrsearch_jax.runtime.coordinator import bind_address

ETC_HOSTS = {
    "node1": ["127.0.1.1"],  # as Debian and Ubuntu write it
    "node2": ["::1", "127.0.0.1"],
    "node3": ["10.0.0.3"],
    "node4": ["127.0.1.1", "10.0.0.4"],
    "localhost": ["127.0.0.1"],
    "ip6-localhost": ["::1"],
}


@pytest.mark.parametrize(
    ("host", "hosts", "expected"),
    [
        ("node1", 2, "[::]"),
        ("node2", 2, "[::]"),
        ("node1", 1, "node1"),
        *(
            (host, 2, host)
            for host in ("node3", "node4", "10.0.0.3", "localhost", "ip6-localhost", "127.0.0.1", "[::1]")
        ),
    ],
)
def test_it_listens_everywhere_only_if_its_own_name_leads_to_loopback(host, hosts, expected, monkeypatch):
    def look_up(name, port, **_):
        return [(None, None, None, "", (address, port)) for address in ETC_HOSTS.get(name, [name])]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    assert bind_address(host, 8476, hosts) == f"{expected}:8476"
