"""What must hold for any model, on one engine of two ranks. This file runs in every CI."""

import contextlib
import copy

import pytest
import torch

import shardwire as sw
from engines import TOLERANCE, assert_matches, cold, distance_of, engine, generate, train
from shardwire.integrations.vllm import cancel, commit, is_staged, stage, update
from tiny_models import tiny


class Job:
    def __init__(self, stack, folder):
        self.folder, self.model = folder, tiny("llama")
        self.model.config.save_pretrained(folder)
        self.registry = stack.enter_context(sw.Registry())
        self.volume = stack.enter_context(sw.Volume(self.registry.address))
        self.weights = self.share(self.model)
        options = cold(self.registry, staging_bytes=1 << 19, ignore=["*.inv_freq"])
        self.llm = stack.enter_context(engine(folder, tensor_parallel_size=2, **options))

    def share(self, parts, **options):
        """As a trainer that has started anew."""
        if hasattr(self, "weights"):
            self.weights.close()
        self.weights = self.volume.share("policy", parts, **options)
        self.weights.publish(1)
        return self.weights


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        job = Job(stack, tmp_path_factory.mktemp("config"))
        job.distance_at_start = distance_of(job.llm, job.model)
        yield job


@pytest.fixture
def job(started):
    started.share(started.model)
    update(started.llm, 1)
    return started


def assert_refuses(llm):
    [output] = generate(llm).outputs
    assert (output.finish_reason, list(output.token_ids)) == ("error", [])


def test_it_starts_from_live_trainers_with_only_a_config(started):
    assert started.distance_at_start < TOLERANCE


def test_logprobs_follow_three_versions_and_no_prefix_outlives_one(job):
    for version in (2, 3, 4):
        assert_matches(job.llm, job.model)
        assert generate(job.llm).num_cached_tokens > 0
        with job.weights.update(version):
            train(job.model)
        assert distance_of(job.llm, job.model) > 0.01
        reports = update(job.llm, version)
        assert [(each["version"], each["direct_share"]) for each in reports] == [(version, 1)] * 2
        assert reports[0]["bytes"] < 0.55 * 4 * job.model.num_parameters()
        assert job.llm.get_weight_version() == str(version)
        assert generate(job.llm).num_cached_tokens == 0
    assert_matches(job.llm, job.model)


def test_another_type_is_cast_within_the_staging_cap(job):
    train(job.model)
    job.share(job.model, dtype=torch.float64)
    for report in update(job.llm):
        assert report["direct_share"] == 0
        assert report["bytes"] > 2 << 19
        assert report["staging_bytes"] <= (1 << 19) + (2 << 20)  # With a packing slot at each end.
    assert_matches(job.llm, job.model)


def test_a_version_that_never_comes_leaves_the_old_one(job):
    with pytest.raises(Exception, match="waiting for version 9"):
        update(job.llm, 9, timeout=0.5)
    assert_matches(job.llm, job.model)
    assert update(job.llm)[0]["version"] == 1


def other_weights(**changes):
    state = tiny("llama", seed=1).state_dict() | changes
    return {key: tensor for key, tensor in state.items() if tensor is not None}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model.norm.weight": None}, "no published key fills 'model.norm.weight'"),
        ({"model.layers.1.self_attn.k_proj.weight": None}, "fills 'model.layers.1.self_attn.qkv"),
        ({"model.rotary_emb.cos_cached": torch.ones(3)}, "reads 'model.rotary_emb.cos_cached'"),
        ({"v_head.weight": torch.ones(3)}, "v_head"),
        ({"model.norm.weight": torch.ones(7)}, "cannot load the published keys"),
    ],
)
def test_other_keys_than_the_models_are_named_and_leave_the_old_version(job, changes, words):
    job.share(other_weights(**changes))
    with pytest.raises(Exception, match=words):
        update(job.llm)
    assert_matches(job.llm, job.model)


def test_ignored_keys_a_copy_of_the_tied_head_and_wrappers_do_no_harm(job):
    state = other_weights(**{"model.rotary_emb.inv_freq": torch.ones(3)})
    job.share({f"_orig_mod.{key}": tensor.clone() for key, tensor in state.items()})
    update(job.llm)
    assert_matches(job.llm, tiny("llama", seed=1))


def test_a_head_that_the_trainer_has_untied_is_refused(job):
    job.share(other_weights(**{"lm_head.weight": torch.ones(250, 128)}))
    with pytest.raises(Exception, match=r"lm_head.*have one destination, but differ"):
        update(job.llm)


def test_after_an_update_that_fails_midway_nothing_is_generated_until_one_succeeds(job):
    state = {key: tensor.double() for key, tensor in other_weights().items()}
    state["model.layers.1.mlp.up_proj.weight"][-1] = 1e300  # Only the second rank's cast fails.
    job.share(state)
    with pytest.raises(Exception, match=r"infinity|rank 1"):
        update(job.llm)
    assert_refuses(job.llm)
    with pytest.raises(Exception, match="version 9"):
        update(job.llm, 9, timeout=0.2)
    assert_refuses(job.llm)
    job.share(job.model)
    update(job.llm)
    assert_matches(job.llm, job.model)


def test_it_generates_from_the_old_version_until_the_staged_one_is_committed(job):
    for version, memory in enumerate(["pinned", "host", "device"], 2):
        old = copy.deepcopy(job.model)
        generate(job.llm)
        stage(job.llm, version, memory=memory)
        assert generate(job.llm).num_cached_tokens > 0
        assert not is_staged(job.llm)
        with job.weights.update(version):
            train(job.model)
        while not is_staged(job.llm):
            assert_matches(job.llm, old)
        job.weights.wait_pulled(readers=2, timeout=60)
        job.weights.retract()  # A commit needs no trainer.
        assert_matches(job.llm, old)
        assert job.llm.get_weight_version() == str(version - 1)
        reports = commit(job.llm)
        assert [(each["version"], each["direct_share"]) for each in reports] == [(version, 0)] * 2
        assert job.llm.get_weight_version() == str(version)
        assert generate(job.llm).num_cached_tokens == 0
        assert_matches(job.llm, job.model)


def test_a_stage_that_fails_or_is_ended_leaves_the_old_version(job):
    stage(job.llm, 9, timeout=0.2)
    with pytest.raises(Exception, match="version 9"):
        commit(job.llm)
    with pytest.raises(sw.Error, match="version 9"):
        is_staged(job.llm)
    for end in (cancel, update, lambda llm: (llm.sleep(level=1), llm.wake_up())):
        stage(job.llm, 9)
        end(job.llm)
        with pytest.raises(Exception, match="no version is staged"):
            commit(job.llm)
        assert_matches(job.llm, job.model)
    stage(job.llm, 9)
    stage(job.llm, 1)
    with pytest.raises(Exception, match="version 1 is staged, not 9"):
        commit(job.llm, 9)
    assert commit(job.llm, 1)[0]["version"] == 1
    assert_matches(job.llm, job.model)


def test_other_types_need_an_update_first_and_a_failed_commit_stops_generation(job):
    state = {key: tensor.double() for key, tensor in other_weights().items()}
    job.share(state)
    stage(job.llm)
    with pytest.raises(Exception, match="ordinary update first"):
        commit(job.llm)
    assert_matches(job.llm, job.model)
    update(job.llm)
    row = state["model.layers.1.mlp.up_proj.weight"][-1]
    right = row.clone()
    with job.weights.update(2):
        row.fill_(1e300)  # Only the second rank's cast fails.
    stage(job.llm, 2)
    with pytest.raises(Exception, match="infinity"):
        commit(job.llm)
    assert_refuses(job.llm)
    with job.weights.update(3):
        row.copy_(right)
    stage(job.llm, 3)
    assert_refuses(job.llm)
    commit(job.llm)
    assert_matches(job.llm, tiny("llama", seed=1))


def stage_and_commit(llm, version):
    stage(llm, version)
    return commit(llm)


def test_a_delta_moves_little_and_a_repeated_version_nothing(job):
    job.share(job.model, delta=True)
    sizes = [each["bytes"] for each in update(job.llm)]
    for version, take in enumerate([update, stage_and_commit, stage_and_commit], 2):
        with job.weights.update(version), torch.no_grad():
            job.model.model.norm.weight[version] += 1
        for report, size in zip(take(job.llm, version), sizes, strict=True):
            assert (report["method"], report["bytes"]) == ("delta", size)
            assert 0 < report["wire_bytes"] < 0.01 * size
            assert report["direct_share"] == (take is update)
        assert_matches(job.llm, job.model)
        for report in take(job.llm, version):
            assert (report["bytes"], report["wire_bytes"], report["direct_share"]) == (0, 0, 0)
        assert_matches(job.llm, job.model)


def test_a_sleeping_engine_serves_nobody_and_takes_an_update_once_awake(job):
    def relays():
        with sw.Client(job.registry.address) as client:
            return [each for each in client.survey().readers if each.offers is not None]

    assert len(relays()) == 2
    job.llm.sleep(level=2)
    with pytest.raises(Exception, match="asleep"):
        update(job.llm)
    assert not relays()
    job.llm.wake_up()
    with pytest.raises(Exception, match="version 9"):
        update(job.llm, 9, timeout=0.2)
    assert_refuses(job.llm)
    with job.weights.update(2):
        train(job.model)
    update(job.llm, 2)
    assert_matches(job.llm, job.model)


def test_reload_weights_pulls_the_newest(job):
    with job.weights.update(2):
        train(job.model)
    job.llm.collective_rpc("reload_weights")
    assert_matches(job.llm, job.model)


def test_a_wrong_setting_is_named(job):
    with pytest.raises(Exception, match="init_info has no 'adress'; it takes registry"):
        job.llm.init_weight_transfer_engine({"init_info": {"adress": "a:1"}})
    with pytest.raises(Exception, match="enable_lora"):
        update(job.llm, lora={"id": 1, "config": {}})
    for info, words in [
        ({"action": "fetch"}, "action must be one of"),
        ({"memory": "host"}, "only for the action 'stage'"),
        ({"action": "stage", "memory": "disk"}, "memory must be"),
        ({"action": "stage", "lora": {"id": 1, "config": {}}}, "cannot be staged"),
        ([{"version": 1}, {"verison": 1}], "no 'verison'"),
        ([{"version": 1}, {"version": 2}], "the same update_info"),
    ]:
        if isinstance(info, list) or info.get("action") != "stage":
            job.llm.start_weight_update()
        with pytest.raises(Exception, match=words):
            job.llm.update_weights({"update_info": info})
    assert_matches(job.llm, job.model)


def test_running_workers_start_one_of_another_layout_when_no_trainer_is_left(job):
    job.weights.close()
    with engine(job.folder, **cold(job.registry)) as other:
        assert_matches(other, job.model)
