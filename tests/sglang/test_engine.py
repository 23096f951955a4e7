"""What must hold for any model, on one offline engine of two ranks."""

import contextlib
import copy

import pytest
import torch

import shardwire as sw
from sglang_engines import REQUEST, assert_matches, distance, engine, tiny, train
from shardwire.integrations.sglang import cancel, commit, is_staged, stage, update


def llama(seed=0):
    return tiny("llama", seed, tie_word_embeddings=True)


class Job:
    def __init__(self, stack, folder):
        self.model, self.weights = llama(), None
        self.registry = stack.enter_context(sw.Registry())
        self.volume = stack.enter_context(sw.Volume(self.registry.address))
        self.engine = stack.enter_context(engine(self.model, folder, tp_size=2))

    def share(self, parts, **options):
        """As a trainer that has started anew."""
        if self.weights is not None:
            self.weights.close()
        self.weights = self.volume.share("policy", parts, **options)
        self.weights.publish(1)

    def update(self, version=None, **options):
        return update(self.engine, self.registry.address, version, **options)

    def stage(self, version=None, **options):
        stage(self.engine, self.registry.address, version, **options)

    def stage_and_commit(self, version):
        self.stage(version)
        return commit(self.engine)

    def generate(self):
        return self.engine.generate(**REQUEST)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Job(stack, tmp_path_factory.mktemp("config"))


@pytest.fixture
def job(started):
    started.share(started.model)
    started.update(1)
    return started


def test_logprobs_follow_three_versions_and_no_prefix_outlives_one(job):
    for version in (2, 3, 4):
        assert_matches(job.generate(), job.model)
        assert job.generate()["meta_info"]["cached_tokens"] > 0
        with job.weights.update(version):
            train(job.model)
        assert distance(job.generate(), job.model) > 0.01
        reports = job.update(version)
        job.weights.wait_pulled(readers=2, timeout=10)
        assert [(each["version"], each["direct_share"]) for each in reports] == [(version, 1)] * 2
        assert reports[0]["bytes"] < 0.55 * 4 * job.model.num_parameters()
        about = job.generate()["meta_info"]
        assert (about["cached_tokens"], about["weight_version"]) == (0, str(version))
    assert_matches(job.generate(), job.model)


def test_another_type_is_cast(job):
    train(job.model)
    job.share(job.model, dtype=torch.float64)
    assert [each["direct_share"] for each in job.update(staging_bytes=1 << 19)] == [0, 0]
    assert_matches(job.generate(), job.model)


def test_a_version_that_never_comes_leaves_the_old_one(job):
    with pytest.raises(sw.Error, match="waiting for version 9"):
        job.update(9, timeout=0.5)
    assert_matches(job.generate(), job.model)
    assert job.update()[0]["version"] == 1


def other_weights(changes):
    state = llama(seed=1).state_dict() | changes
    return {key: tensor for key, tensor in state.items() if tensor is not None}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model.norm.weight": None}, "no published key fills 'model.norm.weight'"),
        ({"model.layers.1.self_attn.k_proj.weight": None}, "fills 'model.layers.1.self_attn.qkv"),
        ({"v_head.weight": torch.ones(3)}, "no rank of the engine reads 'v_head.weight'"),
        ({"model.norm.weight": torch.ones(7)}, "the loader failed at 'model.norm.weight'"),
    ],
)
def test_other_keys_than_the_models_are_named_and_leave_the_old_version(job, changes, words):
    job.share(other_weights(changes))
    with pytest.raises(sw.Error, match=words):
        job.update()
    assert_matches(job.generate(), job.model)


def test_ignored_keys_a_copy_of_the_tied_head_and_wrappers_do_no_harm(job):
    state = other_weights({"v_head.weight": torch.ones(3)})
    job.share({f"_orig_mod.{key}": tensor.clone() for key, tensor in state.items()})
    job.update(ignore=["*v_head.*"])
    assert_matches(job.generate(), llama(seed=1))


def test_a_head_that_the_trainer_has_untied_is_refused(job):
    job.share(other_weights({"lm_head.weight": torch.ones(250, 128)}))
    with pytest.raises(sw.Error, match="have one destination, but differ"):
        job.update()


def assert_refuses(job):
    with pytest.raises(Exception, match="failed part of the way"):
        job.generate()


def test_after_an_update_that_fails_midway_nothing_is_generated_until_one_succeeds(job):
    state = {key: tensor.double() for key, tensor in other_weights({}).items()}
    state["model.layers.1.mlp.up_proj.weight"][-1] = 1e300  # Only the second rank's cast fails.
    job.share(state)
    with pytest.raises(sw.Error, match=r"up_proj.*infinity"):
        job.update()
    assert_refuses(job)
    with pytest.raises(sw.Error, match="version 9"):
        job.update(9, timeout=0.2)
    assert_refuses(job)
    assert job.engine.begin_weight_update()[0]
    assert job.engine.end_weight_update()[0]
    assert_refuses(job)
    job.share(job.model)
    job.update()
    assert_matches(job.generate(), job.model)


def test_it_generates_from_the_old_version_until_the_staged_one_is_committed(job):
    for version, memory in enumerate(["pinned", "host", "device"], 2):
        old = copy.deepcopy(job.model)
        job.generate()
        job.stage(version, memory=memory)
        assert job.generate()["meta_info"]["cached_tokens"] > 0
        assert not is_staged(job.engine)
        with job.weights.update(version):
            train(job.model)
        while not is_staged(job.engine):
            assert_matches(job.generate(), old)
        job.weights.retract()  # A commit needs no trainer.
        assert_matches(result := job.generate(), old)
        assert result["meta_info"]["weight_version"] == str(version - 1)
        assert [each["version"] for each in commit(job.engine, version)] == [version] * 2
        assert_matches(result := job.generate(), job.model)
        about = result["meta_info"]
        assert (about["cached_tokens"], about["weight_version"]) == (0, str(version))


def test_a_stage_that_fails_or_is_ended_leaves_the_old_version(job):
    def release():
        job.engine.release_memory_occupation(["kv_cache"])
        job.engine.resume_memory_occupation(["kv_cache"])

    job.stage(9, timeout=0.2)
    with pytest.raises(sw.Error, match="version 9"):
        commit(job.engine)
    for end in (lambda: cancel(job.engine), job.update, release):
        job.stage(9)
        end()
        with pytest.raises(sw.Error, match="no version is staged"):
            commit(job.engine)
        assert_matches(job.generate(), job.model)
    with pytest.raises(sw.Error, match="ordinary update first"):
        job.stage(name="other")
    assert job.stage_and_commit(1)[0]["version"] == 1


def test_other_types_need_an_update_first_and_a_failed_commit_stops_generation(job):
    state = {key: tensor.double() for key, tensor in other_weights({}).items()}
    job.share(state)
    with pytest.raises(sw.Error, match="ordinary update first"):
        job.stage_and_commit(1)
    assert_matches(job.generate(), job.model)
    job.update()
    with job.weights.update(2):
        state["model.layers.1.mlp.up_proj.weight"][-1] = 1e300  # Only one rank's cast fails.
    with pytest.raises(sw.Error, match="infinity"):
        job.stage_and_commit(2)
    assert_refuses(job)
    job.share({key: tensor.double() for key, tensor in job.model.state_dict().items()})
    job.stage_and_commit(1)
    assert_matches(job.generate(), job.model)


def test_a_delta_moves_little_and_a_repeated_version_nothing(job):
    job.share(job.model, delta=True)
    sizes = [each["bytes"] for each in job.update()]
    for version, take in enumerate([job.update, job.stage_and_commit, job.update], 2):
        with job.weights.update(version), torch.no_grad():
            job.model.model.norm.weight[version] += 1
        for report, size in zip(take(version), sizes, strict=True):
            assert (report["method"], report["bytes"]) == ("delta", size)
            assert 0 < report["wire_bytes"] < 0.01 * size
        for report in take(version):
            assert (report["bytes"], report["wire_bytes"], report["direct_share"]) == (0, 0, 0)
        assert_matches(job.generate(), job.model)


def test_sglangs_own_updates_work_in_between(job, tmp_path):
    llama(seed=2).save_pretrained(tmp_path)
    assert job.engine.update_weights_from_disk(str(tmp_path), "auto")[0]
    assert_matches(job.generate(), llama(seed=2))
    job.update(1)
    assert_matches(job.generate(), job.model)


def test_it_is_refused_within_a_session(job):
    job.engine.begin_weight_update()
    with pytest.raises(sw.Error, match="end_weight_update first"):
        job.update()
    job.engine.end_weight_update()
    assert_matches(job.generate(), job.model)


def test_it_is_refused_while_the_weights_are_released(job):
    job.engine.release_memory_occupation()
    with pytest.raises(sw.Error, match="resume_memory_occupation first"):
        job.update()
    job.engine.resume_memory_occupation()
    job.update()
    assert_matches(job.generate(), job.model)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"nmae": "policy"}, "no 'nmae'; it takes registry"),
        ({"ignore": "*"}, "list of strings"),
        ({"action": "fetch"}, "action must be one of"),
        ({"memory": "host"}, "only for the action 'stage'"),
        ({"version": -1}, "version"),
        ({"transports": ["pigeon"]}, "pigeon"),
    ],
)
def test_a_wrong_option_is_named(job, options, words):
    with pytest.raises(sw.Error, match=words):
        job.update(**options)
    assert_matches(job.generate(), job.model)
