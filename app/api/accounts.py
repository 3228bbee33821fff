"""Whether a connection on loopback comes from the account that the server runs as."""

import os
import struct
from collections.abc import Iterator
from ipaddress import ip_address
from pathlib import Path

from gradsight.app.hosts import as_address

# Linux lists every TCP socket here, with its account. Other systems have no such list.
_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))

Endpoint = tuple[str, int]


def is_own_connection(client: Endpoint, server: Endpoint) -> bool:
    """False also where the system cannot tell."""
    ends = [(as_address(host), port) for host, port in (client, server)]
    client_port = f":{client[1]:04X} "
    for line in _sockets():
        if client_port not in line:
            continue
        _, local, remote, _, _, _, _, uid, _, inode, *_ = line.split()
        found = [(as_address(host), port) for host, port in map(_endpoint, (local, remote))]
        # A socket that its process has closed has no inode, and is listed as root's.
        if found == ends and inode != "0":
            return int(uid) == os.geteuid()
    return False


def _sockets() -> Iterator[str]:
    for table in filter(Path.exists, _SOCKET_TABLES):
        with table.open() as lines:
            yield from lines


def _endpoint(text: str) -> Endpoint:
    """Read `ADDRESS:PORT`. The address is in 32-bit words of the machine's own byte order."""
    address, port = text.split(":")
    words = [int(address[start : start + 8], 16) for start in range(0, len(address), 8)]
    return str(ip_address(struct.pack(f"={len(words)}I", *words))), int(port, 16)
