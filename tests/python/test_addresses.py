"""Which address is announced, on hosts that here are new network namespaces."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from processes import PATIENCE

WIRE = "192.0.2.1"

COMMANDS = """
set -e
hostname node-a
names() { printf '%s\\n' '127.0.0.1 localhost' "$@" >hosts; }
names '127.0.1.1 node-a.example.com node-a head' '127.0.0.1 alias'
mount --bind hosts /etc/hosts
ip link set lo up

running() { until ip link show "$1" | grep -q 'state UP'; do sleep 0.01; done; }
assign() { ip address add "$2" dev "$1"; running "$1"; }
pair() { ip link add "$1" type veth peer name "$1-far"; ip link set "$1-far" up; }
wire() { pair "$1"; ip link set "$1" up; assign "$@"; }
bridge() {
    ip link add "$1" up type bridge
    pair "$1-p"
    ip link set "$1-p" master "$1" up
    assign "$@"
}
uplink() {
    pair nic
    ip link set nic up
    ip link add up0 link nic type macvlan
    ip link set up0 master "$1" up
}
"""

ANNOUNCED = """
import numpy as np, shardwire as sw

def host(server):
    return server.address.rpartition(":")[0]

def port(server):
    return server.address.rpartition(":")[2]

def served_through(address):
    '''By a volume, and by a client that reshares.'''
    with sw.Volume(address) as volume, sw.Client(address) as client:
        volume.share("m", {"w": np.arange(3.0)}).publish(1)
        out = np.zeros(3)
        subscription = client.subscribe("m", {"w": out}, reshare=True)
        subscription.pull()
        assert out.tolist() == [0, 1, 2]
        (reader,) = client.survey().readers
        (announced,) = {host(volume), reader.reshares_at.rpartition(":")[0]}
        return announced
"""


def on_a_host(folder, set_up, script):
    isolated = ["unshare", "--net", "--mount", "--uts", "--map-root-user"]
    if shutil.which("ip") is None or subprocess.run([*isolated, "true"]).returncode != 0:
        pytest.skip("the host is a network namespace, which cannot be made here")
    (folder / "script.py").write_text(ANNOUNCED + textwrap.dedent(script))
    shutil.copy(Path(__file__).with_name("etcd.py"), folder)
    done = subprocess.run(
        [*isolated, "bash", "-c", f'{COMMANDS}\n{set_up}\nexec "$PYTHON" script.py'],
        cwd=folder,
        env={**os.environ, "PYTHON": sys.executable},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


ETH0 = f"wire eth0 {WIRE}/24"
DOCKER = "bridge docker0 172.17.0.1/16"
GATEWAY = "ip route add default via 192.0.2.254"

HOSTS = {
    "one interface": ETH0,
    "docker": f"{DOCKER}; {ETH0}; {GATEWAY}",
    "bridges, no default route": f"bridge any 198.51.100.1/24; bridge cni0 10.42.0.1/24; {ETH0}",
    "name on a bridge": f"{DOCKER}; {ETH0}; names '172.17.0.1 node-a'",
    "name of another host": f"{ETH0}; names '192.0.2.99 node-a'",
    "name off the default route": (
        f"wire eth1 10.0.0.1/24; ip route add default via 10.0.0.2; {ETH0}; names '{WIRE} node-a'"
    ),
    "default route on the second interface": f"wire eth1 10.0.0.1/24; {ETH0}; {GATEWAY}",
    "default route on a bridge": f"{DOCKER}; bridge br0 {WIRE}/24; {GATEWAY}",
    "bridge with an uplink": f"{DOCKER}; bridge br0 {WIRE}/24; uplink br0",
    "addresses with no neighbours": (
        f"ip address add 10.9.9.9/24 dev lo; wire cilium 10.1.0.7/32; wire usb0 169.254.0.2/16;"
        f"{ETH0}"
    ),
    "ipv6 only on a bridge": f"bridge docker0 fd00::1/64; {ETH0}",
}


@pytest.mark.parametrize("host", HOSTS)
def test_a_registry_that_serves_other_hosts_gets_the_address_that_they_reach(tmp_path, host):
    script = """
        for wildcard in ("0.0.0.0:0", "[::]:0"):
            registry = sw.Registry(listen=wildcard)
            print(host(registry), host(sw.Endpoint(listen=wildcard)))
            print(served_through(registry.address), served_through(f"localhost:{port(registry)}"))
    """
    assert on_a_host(tmp_path, HOSTS[host], script) == [WIRE] * 8


def test_however_a_volume_reaches_it_inside_the_host(tmp_path):
    script = """
        registry = sw.Registry(listen="0.0.0.0:0")
        for name in ("node-a", "127.0.0.1", "127.3.2.1", "0.0.0.0", "172.17.0.1", "10.0.0.1"):
            print(served_through(f"{name}:{port(registry)}"))
    """
    set_up = f"{DOCKER}; {ETH0}; wire eth1 10.0.0.1/24"
    assert on_a_host(tmp_path, set_up, script) == [WIRE] * 5 + ["10.0.0.1"]


def test_ipv6_is_announced_where_it_is_served(tmp_path):
    script = """
        registry = sw.Registry(listen="[::]:0")
        print(host(registry), served_through(f"[::1]:{port(registry)}"))
        print(served_through(f"127.0.0.1:{port(registry)}"))
    """
    set_up = f"bridge docker0 fd00::1/64; {ETH0}; ip address add 2001:db8::1/64 dev eth0 nodad"
    assert on_a_host(tmp_path, set_up, script) == ["[2001:db8::1]", "[2001:db8::1]", WIRE]


@pytest.mark.parametrize(
    "names", [":", "names '127.0.0.1 node-a node-a.example.com' '127.0.1.1 head'"]
)
def test_listening_on_the_hosts_own_name_serves_other_hosts(tmp_path, names):
    script = """
        for name in ("node-a", "NODE-A.example.com", "head"):
            registry = sw.Registry(listen=f"{name}:0")
            volume = sw.Volume(registry.address, listen=f"{name}:0")
            print(host(registry), host(volume), host(sw.Endpoint(listen=f"{name}:0")))
            print(served_through(f"{name}:{port(registry)}"))
    """
    assert on_a_host(tmp_path, f"{DOCKER}; {ETH0}; {names}", script) == [WIRE] * 12


def test_what_was_kept_inside_the_host_stays_there(tmp_path):
    script = f"""
        import socket

        print(host(sw.Endpoint()))
        for listen in (None, "localhost:0", "alias:0", "127.0.1.1:0", "172.17.0.1:0"):
            registry = sw.Registry(listen=listen)
            with (
                socket.create_server(("{WIRE}", int(port(registry)))),
                socket.create_server(("::", int(port(registry))), family=socket.AF_INET6),
            ):
                print(host(registry), served_through(registry.address))
    """
    assert on_a_host(tmp_path, HOSTS["docker"], script) == [
        *["127.0.0.1"] * 7,
        *["127.0.1.1", "127.0.0.1"],
        *["172.17.0.1"] * 2,
    ]


def test_a_host_with_only_loopback_uses_it(tmp_path):
    script = """
        for listen in ("0.0.0.0:0", "node-a:0"):
            registry = sw.Registry(listen=listen)
            print(host(registry), served_through(f"node-a:{port(registry)}"))
    """
    assert on_a_host(tmp_path, "", script) == ["127.0.0.1"] * 4


@pytest.mark.parametrize(
    ("hosts", "announced"),
    [(["0.0.0.0"], WIRE), (["127.0.0.1", "10.0.0.1"], "10.0.0.1"), (["127.0.0.1"], "127.0.0.1")],
)
def test_etcd_on_this_host_is_treated_alike(tmp_path, hosts, announced):
    script = f"""
        from etcd import running_etcd

        with running_etcd({hosts}) as address:
            print(served_through(address))
    """
    set_up = f"{HOSTS['docker']}; wire eth1 10.0.0.1/24"
    assert on_a_host(tmp_path, set_up, script) == [announced]
