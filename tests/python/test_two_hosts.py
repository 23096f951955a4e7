"""What users run on two hosts, which here are network namespaces."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from processes import PATIENCE

HERE = Path(__file__).with_name("two_hosts")


def on_two_hosts(folder, command):
    isolated = ["unshare", "--net", "--map-root-user"]
    if shutil.which("ip") is None or subprocess.run([*isolated, "true"]).returncode != 0:
        pytest.skip("the two hosts are network namespaces, which cannot be made here")
    launch = [*isolated, HERE / "launch", folder, command]
    done = subprocess.run(launch, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_torchrun(tmp_path):
    command = f"""
        GLOO_SOCKET_IFNAME=wire {shlex.quote(sys.executable)} -m torch.distributed.run \\
            --nnodes 2 --node-rank $host --master-addr 192.0.2.1 --master-port 29500 \\
            {shlex.quote(str(HERE / "rank.py"))}
    """
    assert sorted(on_two_hosts(tmp_path, command)) == [
        "rank 0 read [0.0, 1.0] by local+tcp through 192.0.2.1",
        "rank 1 read [0.0, 1.0] by local+tcp through 192.0.2.1",
    ]


def test_the_bandwidth_tool(tmp_path):
    command = """
        export SHARDWIRE_TOKEN=one-for-both
        cd "$folder"
        if ((host == 0)); then
            shardwire bench --listen 0.0.0.0:7410 --json >ready &
            until [[ -e finished ]]; do sleep 0.1; done
            kill $! && wait $!
        else
            trap 'touch finished' EXIT
            until [[ -s ready ]]; do sleep 0.1; done
            shardwire bench --connect 192.0.2.1:7410 --json \\
                --shape 256x64 --tensors 2 --from '2:S(0)' --to '4:S(1)'
        fi
    """
    (row,) = map(json.loads, on_two_hosts(tmp_path, command))
    assert (row["transport"], row["verified"], row["useful_bytes"]) == ("tcp", True, 16384)
