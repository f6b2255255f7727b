"""Which of this machine's network interfaces gloo listens on."""

import contextlib
import ipaddress
import socket
import struct
import sys

_GET_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR.


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


def interface_towards(host: str, port: int) -> str | None:
    """Returns the interface that leads to `host`, or None to leave the choice to gloo.

    gloo takes the one that this machine's own name resolves to, which on many is loopback, out of the others' reach.
    """
    if is_loopback(host):
        return socket.if_indextoname(1)
    if sys.platform != "linux":
        return None
    import fcntl

    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # This only looks up the route, and sends nothing.
        ours = probe.getsockname()[0]
        if is_loopback(ours):  # `host` is our own name, and /etc/hosts sends it to loopback.
            return None
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == ours:
                    return name
    return None
