"""An engine of one rank behind SGLang's HTTP server."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import requests
import torch

import shardwire as sw
from sglang_engines import OPTIONS, PROMPT, REQUEST, assert_matches, tiny, train

KEY = "test-key"


class Job:
    def __init__(self, stack, folder):
        self.model = tiny("qwen3", head_dim=32)
        self.model.config.save_pretrained(folder)
        self.registry = stack.enter_context(sw.Registry())
        self.volume = stack.enter_context(sw.Volume(self.registry.address))
        self.weights, self.version = self.volume.share("policy", self.model), 0
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        options = OPTIONS | {"model_path": folder, "port": port, "skip_server_warmup": True}
        options |= {"context_length": 4096, "max_total_tokens": 8192, "admin_api_key": KEY}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        server = subprocess.Popen(
            [sys.executable, "-m", "sglang.launch_server"]
            + [flag.removesuffix("=True") for flag in flags],
            env=os.environ | {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"},
            start_new_session=True,
        )
        stack.callback(server.wait)
        stack.callback(os.killpg, server.pid, signal.SIGKILL)
        while server.poll() is None:
            with contextlib.suppress(requests.ConnectionError):
                requests.get(f"{self.url}/model_info").raise_for_status()
                return
            time.sleep(0.5)
        pytest.fail("the server did not start")

    def post(self, path, **body):
        headers = {"Authorization": f"Bearer {KEY}"}
        return requests.post(f"{self.url}/{path}", json=body, headers=headers, timeout=120)

    def step(self):
        self.version += 1
        with self.weights.update(self.version):
            train(self.model)

    def update(self, **payload):
        payload = {"registry": self.registry.address, "version": self.version, **payload}
        label = str(payload["version"])
        return self.post(
            "plugin_weight_update", handler="shardwire", payload=payload, weight_version=label
        )

    def assert_matches(self):
        assert_matches(self.post("generate", **REQUEST).json(), self.model)

    @contextlib.contextmanager
    def long_request(self):
        """Yields the rest of its stream, once it is running."""
        asked = {"max_new_tokens": 4000, "ignore_eos": True}
        body = {"input_ids": PROMPT, "sampling_params": asked, "stream": True}
        with requests.post(f"{self.url}/generate", json=body, stream=True, timeout=120) as reply:
            lines = reply.iter_lines()
            next(lines)
            yield lines


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Job(stack, tmp_path_factory.mktemp("config"))


def test_logprobs_follow_three_versions(job):
    for _ in range(3):
        job.step()
        [report] = json.loads(job.update().json()["message"])
        assert (report["version"], report["direct_share"]) == (job.version, 1)
        job.assert_matches()


def test_running_requests_must_give_up_their_cache(job):
    job.step()
    with job.long_request():
        job.post("pause_generation", mode="in_place").raise_for_status()
        assert "running requests hold a cache" in job.update().json()["message"]
        job.post("pause_generation", mode="retract").raise_for_status()
        job.update().raise_for_status()
        job.post("continue_generation").raise_for_status()
        job.assert_matches()
        job.post("abort_request", abort_all=True).raise_for_status()


def test_a_stage_waits_for_no_running_request(job):
    def send(**payload):
        reply = job.post("plugin_weight_update", handler="shardwire", payload=payload)
        reply.raise_for_status()
        return json.loads(reply.json()["message"])

    job.step()
    job.update().raise_for_status()
    assert "with the commit" in job.update(action="stage").json()["message"]
    with job.long_request() as stream:
        job.step()
        send(action="stage", registry=job.registry.address, version=job.version)
        while (status := send(action="status")) != [{"state": "staged", "version": job.version}]:
            assert status == [{"state": "running"}]
        job.post("abort_request", abort_all=True).raise_for_status()
        assert b'"abort"' in b"".join(stream)  # So it was still running.
    send(action="commit")
    job.assert_matches()


def test_a_failure_midway_ends_waiting_requests_and_refuses_new_ones(job):
    state = {key: tensor.double() for key, tensor in job.model.state_dict().items()}
    state["model.norm.weight"] = torch.full([128], 1e300, dtype=torch.float64)
    job.volume.share("broken", state).publish(1)
    with job.long_request() as stream:
        job.post("pause_generation", mode="retract").raise_for_status()
        assert "infinity" in job.update(name="broken", version=1).json()["message"]
        job.post("continue_generation").raise_for_status()
        assert b'"abort"' in b"".join(stream)
    assert job.post("generate", **REQUEST).status_code == 503
    job.step()
    job.update().raise_for_status()
    job.assert_matches()


def test_bad_requests_are_refused_and_other_handlers_are_left_to_sglang(job):
    for body, words in [
        ({"handler": "shardwire"}, "needs 'registry'"),
        ({"handler": "shardwire", "payload": {"registry": 7}}, "InvalidArgument"),
        ({"handler": "shardwire", "payload": {"registry": ""}, "selector": "draft"}, "no draft"),
        ({"handler": "other"}, "between begin_weight_update"),
    ]:
        reply = job.post("plugin_weight_update", **body)
        assert reply.status_code == 400
        assert words in reply.json()["message"]
