import os
import socket
from types import SimpleNamespace

import pytest

from rlmech.distributed import network

ADDRESSES = {"lo": "127.0.0.1", "docker0": "192.0.2.1", "eth0": "192.0.2.2", "ib0": "192.0.2.3"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"WORLD_SIZE": "8"}, "lo"),
        ({}, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "ib"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "=ib0"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "^docker0"}, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "^docker,eth"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "=eth,ib0"}, "ib0"),
        ({"MASTER_ADDR": "this-node"}, "eth0"),
        ({"MASTER_ADDR": "127.0.0.1"}, "lo"),
        ({"GLOO_SOCKET_IFNAME": "bond0"}, "bond0"),
    ],
)
def test_gloo_interface_is_loopback_on_one_node_and_routable_on_several(monkeypatch, environment, expected):
    interfaces = {name: [SimpleNamespace(family=socket.AF_INET, address=value)] for name, value in ADDRESSES.items()}
    monkeypatch.setattr(network.psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(network, "_get_source_address", {"other-node": ADDRESSES["eth0"], "this-node": "127.0.0.1"}.get)
    two_nodes = {"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8", "MASTER_ADDR": "other-node"}
    monkeypatch.setattr(os, "environ", two_nodes | environment)

    network.select_network_interface()

    assert os.environ["GLOO_SOCKET_IFNAME"] == expected


def test_source_address_of_loopback_is_loopback():
    assert network._get_source_address("127.0.0.1") == "127.0.0.1"
