"""Surveys, metrics and logs."""

import json
import math
import os
import socket
import subprocess

import pytest
import torch

import shardwire as sw
from processes import eventually, run_script
from tensors import identical, numbered


def free_urls(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    urls = [f"http://127.0.0.1:{each.getsockname()[1]}" for each in sockets]
    for each in sockets:
        each.close()
    return urls


@pytest.fixture
def etcd(tmp_path):
    client, peer = free_urls(2)
    flags = {
        "data-dir": tmp_path / "data",
        "listen-client-urls": client,
        "advertise-client-urls": client,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
        "heartbeat-interval": 20,
        "election-timeout": 100,
    }
    address, log = client.replace("http", "etcd") + "/job", tmp_path / "log"
    with log.open("w") as output:
        command = ["etcd", *(f"--{name}={value}" for name, value in flags.items())]
        server = subprocess.Popen(command, stdout=output, stderr=output)

    def serves():
        assert server.poll() is None, log.read_text()
        try:
            sw.Client(address).close()
        except sw.PeerLost:
            return False
        return True

    try:
        eventually(serves)
        yield address
    finally:
        server.kill()
        server.wait()


@pytest.fixture(params=["registry", "etcd"])
def address(request):
    backend = request.getfixturevalue(request.param)
    return getattr(backend, "address", backend)


def value_of(metrics, name, **labels):
    (found,) = (m for m in metrics if m.name == name and labels.items() <= m.labels.items())
    return found.value


def test_a_survey_follows_a_sync(address):
    whole, out = numbered(4, 3), torch.zeros(4, 3)
    with sw.Volume(address) as volume, sw.Client(address) as client:
        shares = []
        for rank, rows in enumerate(whole.chunk(2)):
            part = sw.Part("w", rows, sw.Slice((2 * rank, 0), (2, 3)), (4, 3))
            shares.append(volume.share("m", [part], rank=rank, world_size=2, run="job"))
        subscription = client.subscribe("m", {"w": out}, reshare=True)
        shares[0].publish(7)

        survey = client.survey()
        (run,) = survey.models[0].runs
        gap = sw.Gap("m/w", 7, (4, 3), (sw.Slice((2, 0), (2, 3)),), "")
        ranks = (sw.RankInfo(0, volume.address, (7,)), sw.RankInfo(1, "", ()))
        versions = (sw.VersionInfo(7, (1,), (), (gap,)),)
        assert run == sw.RunInfo(run.id, "job", "incomplete", 2, 1, 48, (), ranks, versions)
        assert not run.versions[0].complete
        assert list(survey.keys) == client.list()
        here = (socket.gethostname(), os.getpid())
        volume_id = volume.metrics()[0].labels["id"]
        assert survey.volumes == (sw.VolumeInfo(volume_id, volume.address, *here, 1, 24),)
        assert [(reader.model, reader.version) for reader in survey.readers] == [("m", None)]

        shares[1].publish(7)
        subscription.pull()
        shares[0].wait_pulled(1)
        assert identical(out, whole)
        survey = client.survey("m/", keys=False)
        assert survey.keys == ()
        assert survey.models[0].runs[0].versions[0].complete
        (reader,) = survey.readers
        assert (reader.connected, reader.host, reader.pid) == (True, *here)
        assert (reader.version, reader.run, reader.offers) == (7, run.id, 7)
        command = ["shardwire", "ls", "--registry", address, "--json", "--show", "readers"]
        assert json.loads(subprocess.check_output(command)) == {"type": "reader", **vars(reader)}

        volume.put("p", whole[:1], slice=sw.Slice((0, 0), (1, 3)), global_shape=(4, 3))
        assert client.survey("p").incomplete_puts[0].regions == (sw.Slice((1, 0), (3, 3)),)


def test_metrics_of_several_objects_make_one_scrape(registry, volume, client):
    volume.put("w", numbered(6))
    client.get("w")
    with pytest.raises(sw.KeyNotFound):
        client.get("nothing")
    metrics = client.metrics({"id": 'a "b"\n', "rank": 3})
    assert value_of(metrics, "failures", call="get", code="KeyNotFound") == 1
    assert value_of(metrics, "useful_bytes", call="get", transport="local") == 24
    (waits,) = (metric for metric in metrics if metric.name == "lease_wait_seconds")
    assert (waits.kind, waits.buckets[-1]) == ("histogram", (math.inf, 1))
    assert registry.counters()["sessions"] == 2

    lines = sw.prometheus_text(registry, volume, metrics).splitlines()
    assert lines.count("# TYPE shardwire_call_seconds histogram") == 1
    labels = r'{id="a \"b\"\n",rank="3",role="client"}'
    assert f"shardwire_plans_built_total{labels} 1" in lines
    assert f"shardwire_lease_wait_seconds_count{labels} 1" in lines


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("twice", lambda client: sw.prometheus_text(client, client)),
        ("no metrics", lambda client: sw.prometheus_text(client.counters())),
        ("no metrics", lambda client: sw.prometheus_text(None)),
        ("'a-b'", lambda client: sw.prometheus_text(client.metrics({"a-b": "c"}))),
        ("'role'", lambda client: client.metrics({"role": "trainer"})),
        ("'rank' must be a string", lambda client: client.metrics({"rank": None})),
        ("must be a dict", lambda client: client.metrics("rank")),
    ],
)
def test_bad_metrics_are_named(client, message, call):
    with pytest.raises(sw.InvalidArgument, match=message):
        call(client)


WARNING_ON_DEMAND = """
import contextlib, logging, os, sys, threading
import shardwire as sw

sys.modules["torch"] = sys.modules["numpy"] = None  # They would only make this slower.

def warn(times=1):
    with sw.Registry() as registry:
        volume, client = sw.Volume(registry.address), sw.Client(registry.address)
        weights = volume.empty((1,), "uint8")
        share = volume.share("m", {"w": weights})
        for version in range(times):
            share.publish(version)
            memoryview(weights)[0] += 1
            with contextlib.suppress(sw.VerifyFailed):
                client.get("m/w")
        client.close()
        volume.close()

def log_to(emit):
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: emit(record.getMessage())
    logging.getLogger("shardwire").addHandler(handler)
"""


def test_warnings_are_printed_only_when_asked_for():
    assert run_script(WARNING_ON_DEMAND + "warn()") == ""
    asked = "logging.basicConfig(stream=sys.stdout); warn()"
    assert run_script(WARNING_ON_DEMAND + asked).startswith("WARNING:shardwire:'w' was changed")


def test_a_slow_or_failing_handler_holds_up_no_call_and_loses_nothing_at_exit():
    script = """
finished = threading.Event()
def emit(message):
    finished.wait()
    print(message[:15])
    raise RuntimeError
log_to(emit)
warn(times=3)
finished.set()
"""
    assert run_script(WARNING_ON_DEMAND + script) == "'w' was changed\n" * 3


def test_a_forked_child_logs_for_itself():
    script = """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
parent, heard = os.getpid(), threading.Event()
log_to(lambda message: (print(os.getpid() == parent, flush=True), heard.set()))
warn()
heard.wait()
if os.fork() == 0:
    warn()
    sys.exit()
print(os.wait()[1])
"""
    assert run_script(WARNING_ON_DEMAND + script).split() == ["True", "False", "0"]
