"""A short run on each registry, and proof that a run can fail."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import schedule
import shardwire as sw
from child import Outcome
from journal import Journal
from model import KEYS, STYLES, Cell, Model, Style
from network import ISOLATE
from oracle import WINDOW, Oracle
from roles import Pulled

SEED = 152
"""Its faults are short, though on each registry some outlast the silence limit."""
FAULTS = len(schedule.KINDS)


def chaos(*arguments):
    if shutil.which("unshare") is None or subprocess.run([*ISOLATE, "true"]).returncode != 0:
        pytest.skip("the hosts are namespaces, which cannot be made here")
    # The slack is for a machine that is busy with other things.
    command = [sys.executable, Path(__file__).parent, "--slack=5", f"--seed={SEED}", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=280)
    print(done.stdout)
    result = {}
    for line in done.stdout.splitlines():
        result |= json.loads(line) if line.startswith("{") else {}
    assert done.returncode == (1 if result["violations"] else 0)
    return result


@pytest.mark.parametrize("registry", ["embedded", "etcd"])
def test_a_fault_of_each_kind(registry):
    result = chaos(f"--registry={registry}", f"--faults={FAULTS}")
    assert result["violations"] == []
    assert result["faults"]["all"] == FAULTS
    assert result["pull"]["saw a fault begin"] > 0
    assert result["pull"]["succeeded"] > result["pull"]["first after healing"] > 0
    assert result["commit"]["succeeded"] > 0
    for way in ("by delta", "quantised", "after a flipped bit"):
        assert result["versions taken"][way] > 0


@pytest.mark.parametrize(
    ("sabotage", "faults", "complaints"),
    [
        ("data", 0, ["wrong weights", "a stage changed the live weights"]),
        ("afterwards", 2, ["a late write", "is back after it was deleted"]),
        ("crash", 0, ["reader2 crashed"]),
    ],
)
def test_a_run_notices_sabotage(sabotage, faults, complaints):
    violations = "\n".join(chaos(f"--sabotage={sabotage}", f"--faults={faults}")["violations"])
    assert [complaint for complaint in complaints if complaint not in violations] == []


def test_the_seed_fixes_the_faults():
    first, again, other = (list(schedule.episodes("etcd", seed, 500)) for seed in (1, 1, 2))
    assert first == again != other
    assert sum(map(len, first)) == 500
    for episode in first:
        assert len({name for fault in episode for name in fault.victims if "etcd" in name}) <= 1


def flip_a_bit(weights, job):
    weights.tensors[3][9, 1] ^= 1 << 30


def swap_rows(weights, job):
    weights.tensors[1][[0, 1]] = weights.tensors[1][[1, 0]]


def mix_versions(weights, job):
    weights.write(2, job, 6)


def mix_jobs(weights, job):
    weights.write(2, job + 1, 7)


def keep_old_codes(weights, job):
    weights.write_fp8(job, 6)


def poison(weights, job):
    weights.poison()


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize(
    "harm", [flip_a_bit, swap_rows, mix_versions, mix_jobs, keep_old_codes, poison]
)
def test_only_exact_weights_pass(harm, delta):
    weights, job = Model(Cell(2, 2, 3)), STYLES.index(Style(delta=delta))
    for key in range(KEYS):
        weights.write(key, job, 7)
    weights.write_fp8(job, 7)
    assert weights.stamp() == (job, 7)
    harm(weights, job)
    with pytest.raises(AssertionError, match="wrong weights"):
        weights.stamp()


class Process:
    name = "reader"
    descriptors = 10

    def count(self, folder):
        return self.descriptors if folder == "fd" else 5


@pytest.fixture
def oracle():
    return Oracle(1, Journal(verbose=False))


@pytest.mark.parametrize(
    ("error", "healed", "violations"),
    [
        (sw.PeerLost, False, 0),
        (sw.PeerLost, True, 1),
        (sw.VerifyFailed, False, 1),
        (sw.Error, False, 1),
    ],
)
def test_an_error_needs_an_excuse(oracle, error, healed, violations):
    oracle.check_call("reader", "pull", Outcome(0, error=error("")), healed)
    assert len(oracle.violations) == violations


def test_a_late_return_is_a_violation(oracle):
    oracle.check_deadline("reader", "pull", 2.9, timeout=2)
    oracle.check_deadline("reader", "pull", 3.1, timeout=2)
    assert oracle.violations == ["reader: pull returned 1.10 s after its deadline"]


def test_an_unwanted_version_or_job_is_a_violation(oracle):
    reader = Process()
    oracle.check_pulled(reader, Pulled(2, 7, 0, set()), {"min_version": 7})
    assert oracle.violations == []
    oracle.check_pulled(reader, Pulled(2, 7, 0, set()), {"min_version": 8})
    oracle.check_pulled(reader, Pulled(2, 7, 0, set()), {"version": 6})
    oracle.check_pulled(reader, Pulled(1, 7, 0, set()), {})
    assert len(oracle.violations) == 3


def test_a_leak_is_a_violation_and_a_peak_is_not(oracle):
    reader = Process()
    for reader.descriptors in [10] * WINDOW + [90, 90, 10] * WINDOW:
        oracle.check_growth(reader)
    assert oracle.violations == []
    for reader.descriptors in range(10, 50):
        oracle.check_growth(reader)
    assert len(oracle.violations) == 1
