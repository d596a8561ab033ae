"""Selects the network interface on which ranks listen."""

import os
import socket
import sys
from contextlib import suppress

import psutil
from accelerate.utils import get_int_from_env

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
BRIDGE_PREFIXES = ("docker", "virbr", "br-", "veth")  # interfaces that reach only this node's containers


def select_network_interface(include_gpu_libraries: bool = False) -> None:
    """Set `GLOO_SOCKET_IFNAME` unless the user has: to loopback on one node, and to a routable interface on several.

    By default gloo binds the address of the host name, which is public on some machines and loopback on others.

    Args:
        include_gpu_libraries: Whether NCCL and vLLM are also bound to loopback on one node.
    """
    world_size = get_int_from_env(["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"], 1)
    if world_size == get_int_from_env(["LOCAL_WORLD_SIZE"], 1):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
        if include_gpu_libraries:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", LOOPBACK_INTERFACE)
            os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    elif "GLOO_SOCKET_IFNAME" not in os.environ and (interface := _find_routable_interface()):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def _find_routable_interface() -> str | None:
    """Return the interface that routes to `MASTER_ADDR` if `NCCL_SOCKET_IFNAME` allows it, or else one that it allows.

    The main node needs the second case where /etc/hosts maps its own name to a loopback address.
    """
    master_address = os.environ.get("MASTER_ADDR", "localhost")
    if master_address in ("localhost", "::1") or master_address.startswith("127."):
        return LOOPBACK_INTERFACE
    selection = os.environ.get("NCCL_SOCKET_IFNAME", "")
    addresses = {
        name: [entry.address for entry in entries if entry.family == socket.AF_INET]
        for name, entries in psutil.net_if_addrs().items()
    }
    names = [name for name in addresses if addresses[name] and name != LOOPBACK_INTERFACE]
    names = [name for name in names if not selection or _matches_selection(name, selection)]
    source_address = _get_source_address(master_address)
    return min(
        names, key=lambda name: (source_address not in addresses[name], name.startswith(BRIDGE_PREFIXES)), default=None
    )


def _matches_selection(name: str, selection: str) -> bool:
    """Apply NCCL's syntax: a list of prefixes, which a leading `^` negates and a leading `=` makes exact names."""
    is_negated = selection.startswith("^")
    selection = selection.removeprefix("^")
    patterns = tuple(filter(None, selection.removeprefix("=").split(",")))
    is_match = name in patterns if selection.startswith("=") else name.startswith(patterns)
    return is_match != is_negated


def _get_source_address(host: str) -> str | None:
    """Look up the local address in the route to `host`. Connecting a datagram socket sends no packet."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as datagram_socket:
        datagram_socket.connect((host, 1))
        return datagram_socket.getsockname()[0]
    return None
