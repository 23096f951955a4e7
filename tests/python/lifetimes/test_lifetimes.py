"""What happens to objects that nothing refers to."""

import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch

import shardwire as sw
from processes import PATIENCE, eventually, run_script
from tensors import identical, numbered


def test_a_registry_serves_until_it_is_closed():
    registry = weakref.ref(sw.Registry())
    gc.collect()
    with sw.Volume(registry().address) as volume, sw.Client(registry().address) as client:
        volume.put("w", b"kept")
        assert client.get("w") == b"kept"
    registry().close()
    assert registry() is None


def test_a_job_can_be_sent_without_its_registry(registry, client):
    with pickle.loads(pickle.dumps(sw.Job(registry.address, "t", "run", 0, 2, registry))) as job:
        assert (job.address, job.token, job.run) == (registry.address, "t", "run")
    assert client.keys() == []


def test_closing_a_job_in_a_forked_child_is_harmless():
    output = run_script("""
        import os, warnings, shardwire as sw

        warnings.simplefilter("ignore", DeprecationWarning)  # Of forking with threads.
        registry = sw.Registry()
        job = sw.Job(registry.address, "t", "run", 0, 1, registry)
        if os.fork() == 0:
            job.close()
            os._exit(0)
        print(os.wait()[1], sw.Client(registry.address).keys())
    """)
    assert output == "0 []\n"


RANK_0 = """
import sys, torch.distributed as dist, shardwire as sw

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
closed, job = sw.bootstrap(), sw.bootstrap()
closed.close()
volume = sw.Volume(job.address)
volume.put("first", b"")
print(job.address, flush=True)
sys.stdin.read()
exec(sys.argv[1])
"""
CAUGHT_EXIT = "try: sys.exit(1)\nexcept SystemExit: pass"


@pytest.mark.parametrize(
    "ending", ["pass", "job.close()", "sys.exit(0)", "with job: sys.exit()", CAUGHT_EXIT]
)
def test_a_jobs_registry_outlasts_the_other_ranks(ending):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", RANK_0, ending], text=True, **pipes) as first:
        address = first.stdout.readline().strip()
        with sw.Volume(address) as volume, sw.Client(address) as client:
            first.stdin.close()
            eventually(lambda: not client.exists("first", timeout=5))
            with pytest.raises(subprocess.TimeoutExpired):
                first.wait(0.5)
            volume.put("last", b"word", timeout=5)
            assert client.get("last", timeout=5) == b"word"
        assert first.wait(PATIENCE) == 0
        assert "Traceback" not in first.stderr.read()


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("1/0", 1),
        ("job.registry.close(); sys.exit(1)", 1),
        ("sys.exit(3)", 3),
        ("raise SystemExit(2)", 2),
        ("sys.exit('no data')", 1),
        ("with job: sys.exit(1)", 1),
    ],
)
def test_a_rank_0_that_fails_does_not_wait_for_the_others(ending, status):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    command = [sys.executable, "-c", RANK_0, f"sw._native.DEFAULT_PATIENCE = 3600; {ending}"]
    with (
        subprocess.Popen(command, text=True, **pipes) as first,
        sw.Client(first.stdout.readline().strip()),
    ):
        first.stdin.close()
        assert first.wait(PATIENCE) == status


@pytest.mark.parametrize("copy", [False, True])
def test_a_dropped_share_stays_on_offer(volume, client, copy):
    for rank in range(2):
        parts = {f"w{rank}": numbered(3)}
        volume.share("m", parts, rank=rank, world_size=2, copy=copy).publish(1)
    gc.collect()
    out = {"w0": torch.zeros(3), "w1": torch.zeros(3)}
    assert client.subscribe("m", out).pull(timeout=5).version == 1
    assert all(identical(tensor, numbered(3)) for tensor in out.values())


@pytest.mark.parametrize("again", [{}, {"rank": 1, "world_size": 2}], ids=str)
def test_a_dropped_share_goes_when_its_name_is_shared_again(volume, client, again):
    parts = {"w": numbered(3)}
    share = volume.share("m", parts)
    share.publish(1)
    share = volume.share("m", parts, **again)
    with share.update(2):
        assert client.keys() == []


@pytest.mark.parametrize("closed", ["share", "volume"])
def test_closing_lets_go_of_a_shared_module(volume, closed):
    model = torch.nn.Linear(2, 2)
    alive = weakref.ref(model)
    share = volume.share("m", model)
    share.publish(1)
    (share if closed == "share" else volume).close()
    del model, share
    assert alive() is None


def test_a_dropped_volume_takes_its_keys_and_shares_along(registry, client):
    volume = sw.Volume(registry.address)
    volume.put("w", b"")
    volume.share("m", {"w": numbered(3)}).publish(1)
    del volume
    assert client.keys() == []
