"""Other ways to spread a model over ranks, to load it, and to start it."""

import contextlib
import copy
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardwire as sw
from engines import TOLERANCE, Server, assert_matches, cold, engine, generate, train
from shardwire.integrations.vllm import commit, stage, update
from tiny_models import tiny

LORA = {"enable_lora": True, "max_lora_rank": 8, "lora_dtype": "auto"}


@pytest.fixture
def volume(registry):
    with sw.Volume(registry.address) as volume:
        yield volume


def publish(volume, model, folder, name="policy"):
    model.config.save_pretrained(folder)
    weights = volume.share(name, model)
    weights.publish(1)
    return weights


def step_and_pull(llm, model, weights, version, **options):
    with weights.update(version):
        train(model)
    return update(llm, version, **options)


def assert_named(llm, volume, state, words):
    with volume.share("policy", state, replace=True) as weights:
        weights.publish(1)
        with pytest.raises(Exception, match=words):
            update(llm)


def test_expert_parallel_ranks_read_only_their_experts(registry, volume, tmp_path):
    from safetensors.torch import load_file

    model = tiny("qwen3_moe")
    weights = publish(volume, model, tmp_path)
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    with engine(tmp_path, **options, **cold(registry)) as llm:
        reports = step_and_pull(llm, model, weights, 2)
        assert_matches(llm, model)
        assert reports[0]["bytes"] < 0.55 * 4 * model.num_parameters()
        model.save_pretrained(tmp_path / "saved")
        state = load_file(tmp_path / "saved" / "model.safetensors")
        del state["model.layers.1.mlp.experts.3.up_proj.weight"]
        assert_named(llm, volume, state, r"fills 'model.layers.1.mlp.experts.*w13_weight")


@pytest.mark.parametrize("tied", [True, False])
def test_pipeline_stages_read_only_their_layers(tied, registry, volume, tmp_path):
    model = tiny("llama", tie_word_embeddings=tied)
    weights = publish(volume, model, tmp_path)
    with engine(tmp_path, pipeline_parallel_size=2, **cold(registry)) as llm:
        reports = step_and_pull(llm, model, weights, 2)
        assert_matches(llm, model)
        assert all(each["bytes"] < 0.6 * 4 * model.num_parameters() for each in reports)


def test_data_parallel_engines_share_experts_and_must_be_paused(registry, volume, tmp_path):
    model = tiny("qwen3_moe")
    weights = publish(volume, model, tmp_path)
    options = {"data_parallel_size": 2, "enable_expert_parallel": True, "api_server_count": 1}
    with contextlib.closing(Server(tmp_path, **options, **cold(registry))) as server:
        assert server.distance_of(model) < TOLERANCE
        with weights.update(2):
            train(model)
        with pytest.raises(RuntimeError, match="pause them first"):
            server.update(2)
        server.post("pause")
        server.update(2)
        server.post("resume")
        assert server.distance_of(model) < TOLERANCE

        stage_while_serving(server, model, weights, 3)
        server.post("pause")
        server.update(3, action="commit")
        server.post("resume")
        assert server.distance_of(model) < TOLERANCE


def stage_while_serving(server, model, weights, version):
    """Requests run from before the stage until after it, and all see the old version."""
    old, has_ended = copy.deepcopy(model), False

    def ask():
        distances = [server.distance_of(old)]
        while not has_ended:
            distances.append(server.distance_of(old))
        return distances

    with ThreadPoolExecutor() as pool:
        asking = [pool.submit(ask) for _ in range(2)]
        try:
            server.stage(version)
            assert server.distance_of(old) < TOLERANCE
            assert server.states() == {"running"}
            with weights.update(version):
                train(model)
            while (states := server.states()) != {"staged"}:
                assert "failed" not in states
        finally:
            has_ended = True
        assert all(max(each.result()) < TOLERANCE for each in asking)
    assert server.distance_of(model) > 50 * TOLERANCE


def test_a_server_of_one_rank_stages_once_it_has_been_updated(registry, volume, tmp_path):
    model = tiny("llama")
    model.save_pretrained(tmp_path)
    weights = publish(volume, model, tmp_path)
    with contextlib.closing(Server(tmp_path)) as server:
        server.post("init_weight_transfer_engine", init_info={"registry": registry.address})
        with pytest.raises(RuntimeError, match="ordinary update first"):
            server.stage(1)
        server.update(1)
        for version in (2, 3):
            stage_while_serving(server, model, weights, version)
            server.update(version, action="commit")
            assert server.distance_of(model) < TOLERANCE


def test_it_starts_from_a_served_checkpoint(registry, tmp_path):
    model = tiny("qwen3_moe")
    model.save_pretrained(tmp_path / "checkpoint")
    model.config.save_pretrained(tmp_path / "config")
    command = ["shardwire", "serve", tmp_path / "checkpoint", "--name", "policy"]
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen([*command, "--registry", registry.address]))
        stack.callback(server.terminate)
        assert_matches(stack.enter_context(engine(tmp_path / "config", **cold(registry))), model)


def test_what_the_loader_transforms_is_staged_and_also_reshared(registry, volume, tmp_path):
    model = tiny("bloom")  # Its loader reorders the fused q, k and v in a copy.
    weights = publish(volume, model, tmp_path)
    with engine(tmp_path, **cold(registry)) as llm:
        [report] = step_and_pull(llm, model, weights, 2)
        assert 0.5 < report["direct_share"] < 1
        assert_matches(llm, model)
        with weights.update(3):
            train(model)
        stage(llm, 3)
        commit(llm)
        assert_matches(llm, model)
        weights.close()
        with engine(tmp_path, **cold(registry)) as other:
            assert_matches(other, model)
        state = model.state_dict()
        del state["transformer.h.1.self_attention.query_key_value.bias"]
        assert_named(llm, volume, state, "fills 'transformer.h.1.self_attention.query_key_value.b")
        assert generate(llm).outputs[0].finish_reason == "error"


def share_adapter(volume, **options):
    """Returns the model, its share, and the options for `update` and for `generate`."""
    import peft
    from vllm.lora.request import LoRARequest

    from shardwire.integrations import peft as sw_peft

    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(tiny("llama"), config)
    adapters = volume.share("adapter", sw_peft.adapter(model), **options)
    lora = {"id": 1, "name": "adapter", "config": model.peft_config["default"].to_dict()}
    return model, adapters, lora, {"lora_request": LoRARequest("adapter", 1, "adapter")}


def test_lora_adapters_alone_and_merged(registry, volume, tmp_path):
    from shardwire.integrations import peft as sw_peft

    base = tiny("llama")
    base_weights = publish(volume, base, tmp_path)
    model, adapters, lora, request = share_adapter(volume)
    with engine(tmp_path, **LORA, **cold(registry, staging_bytes=1 << 19)) as llm:
        for version in (1, 2):
            step_and_pull(llm, model, adapters, version, lora=lora)
            assert_matches(llm, model, **request)
            assert_matches(llm, base)

        # With LoRA enabled vLLM reloads layer by layer, so the checks have no plan to go by.
        base_weights.close()
        state = tiny("llama", seed=1).state_dict()
        extra = {"model.rotary_emb.cos_cached": torch.ones(3)}
        assert_named(llm, volume, state | extra, "reads 'model.rotary_emb.cos_cached'")
        del state["model.layers.0.self_attn.k_proj.weight"]
        assert_named(llm, volume, state, "fills 'model.layers.0.self_attn.qkv_proj.weight'")
        assert generate(llm).outputs[0].finish_reason == "error"

        merged = volume.share("policy", sw_peft.merged(model), replace=True)
        for version in (1, 2):
            [report] = step_and_pull(llm, model, merged, version)
            assert report["direct_share"] == 0
            assert_matches(llm, model)

        stage(llm, 3)
        step_and_pull(llm, model, adapters, 3, lora=lora)  # The stage goes on beside it.
        with merged.update(3):
            train(model)
        commit(llm)
        assert_matches(llm, model)


class WithFaults:
    """A worker extension."""

    def fail_once(self, method, rank):
        def fail(*arguments):
            delattr(self, method)
            raise MemoryError("no room on this rank")

        if self.rank == rank:
            setattr(self, method, fail)


def test_ranks_never_generate_from_different_adapters(registry, volume, tmp_path):
    publish(volume, tiny("llama"), tmp_path)
    model, adapters, lora, request = share_adapter(volume, delta=True)
    options = LORA | {"tensor_parallel_size": 2, "worker_extension_cls": f"{__name__}.WithFaults"}
    with engine(tmp_path, **options, **cold(registry)) as llm:
        step_and_pull(llm, model, adapters, 1, lora=lora)
        assert [each["wire_bytes"] for each in update(llm, 1, lora=lora)] == [0, 0]
        assert_matches(llm, model, **request)

        # All ranks refuse this one, and keep the old.
        with pytest.raises(Exception, match="max_lora_rank"):
            update(llm, lora=lora | {"config": lora["config"] | {"r": 64}})
        assert_matches(llm, model, **request)

        for version, method in enumerate(["add_lora", "pin_lora"], 2):
            llm.collective_rpc("fail_once", args=(method, 1))
            with pytest.raises(Exception, match="no room on this rank"):
                step_and_pull(llm, model, adapters, version, lora=lora)
            assert generate(llm, **request).outputs[0].finish_reason == "error"
            update(llm)  # The base model is not what failed.
            assert generate(llm, **request).outputs[0].finish_reason == "error"
            update(llm, version, lora=lora)
            assert_matches(llm, model, **request)


class WithDraft:
    """A worker extension. vLLM's CPU runner has no speculation, so this holds the draft for it."""

    def load_draft(self, folder):
        from vllm.config import SpeculativeConfig, set_current_vllm_config
        from vllm.model_executor.model_loader import get_model

        config = copy.copy(self.vllm_config)
        config.compilation_config = copy.copy(config.compilation_config)
        config.compilation_config.static_forward_context = {}
        self.speculative_config = config.speculative_config = SpeculativeConfig(
            method="draft_model",
            model=folder,
            num_speculative_tokens=2,
            target_model_config=self.model_config,
            target_parallel_config=self.parallel_config,
        )
        config.model_config = config.speculative_config.draft_model_config
        with set_current_vllm_config(config):
            draft = get_model(vllm_config=config, prefix="draft_model")
        draft.lm_head = self.get_model().lm_head  # As vLLM does for EAGLE and MTP.
        self.model_runner.get_draft_model = lambda: draft

    def draft_weight(self, name):
        return self.get_draft_model().get_parameter(name).tolist()


def test_a_draft_model_has_a_share_of_its_own(registry, volume, tmp_path):
    model, draft = tiny("llama"), tiny("llama", 1, num_hidden_layers=1, tie_word_embeddings=False)
    publish(volume, model, tmp_path / "target")
    weights = publish(volume, draft, tmp_path / "draft", "draft")
    options = cold(registry, draft_name="draft")
    with engine(
        tmp_path / "target", worker_extension_cls=f"{__name__}.WithDraft", **options
    ) as llm:
        llm.collective_rpc("load_draft", args=(str(tmp_path / "draft"),))
        for version in (1, 2):
            if version > 1:
                step_and_pull(llm, draft, weights, version, draft=True)
            for name in ("model.embed_tokens.weight", "model.layers.0.mlp.down_proj.weight"):
                [held] = llm.collective_rpc("draft_weight", args=(name,))
                assert held[:128] == draft.get_parameter(name)[:128].tolist()
            assert_matches(llm, model)
