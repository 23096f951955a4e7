"""A trainer steps, the engine pulls, and its logprobs are those of transformers."""

import contextlib

import numpy as np
import PIL.Image
import pytest
import torch
import transformers as hf

import shardwire as sw
from engines import TOLERANCE, Server, assert_matches, cold, distance_of, engine, train
from shardwire.integrations.vllm import update
from tiny_models import save_processor, tiny

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARCHITECTURES = ["llama", "gpt2", "qwen3_moe", "deepseek_v3", "gpt_oss", "gemma3_text", "qwen3_vl"]
WITH_VISION = {
    "skip_tokenizer_init": False,
    "limit_mm_per_prompt": {"image": 1, "video": 0},
    "skip_mm_profiling": True,
}


@pytest.fixture(params=[PRETRAINED, *ARCHITECTURES])
def model(request):
    if request.param == PRETRAINED:
        return hf.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    return tiny(request.param)


def save_config(model, folder):
    """Returns the options that an engine needs for it."""
    model.config.save_pretrained(folder)
    if not hasattr(model.config, "vision_config"):
        return {}
    save_processor(folder)
    return WITH_VISION


def assert_follows(model, weights, pull, distance):
    for version in (2, 3, 4):
        with weights.update(version):
            train(model)
        assert distance(model) > 50 * TOLERANCE
        for rank, report in enumerate(pull(version)):
            assert report["version"] == version
            # This loader zeroes the experts' last bias on all ranks but the first.
            stages = model.config.model_type == "gpt_oss" and rank > 0
            assert 0.99 < report["direct_share"] < 1 if stages else report["direct_share"] == 1
        assert distance(model) < TOLERANCE


def test_offline_on_one_rank_from_a_checkpoint(model, registry, tmp_path):
    options = save_config(model, tmp_path)
    model.save_pretrained(tmp_path)
    with (
        sw.Volume(registry.address) as volume,
        engine(tmp_path, **options) as llm,
    ):
        assert_matches(llm, model)
        llm.init_weight_transfer_engine({"init_info": {"registry": registry.address}})
        weights = volume.share("policy", model)
        assert_follows(model, weights, lambda at: update(llm, at), lambda m: distance_of(llm, m))


def test_served_in_parallel_from_a_cold_start(model, registry, tmp_path):
    ranks = 3 if model.config.get_text_config().num_attention_heads == 9 else 2
    options = save_config(model, tmp_path) | cold(registry)
    with sw.Volume(registry.address) as volume:
        weights = volume.share("policy", model)
        weights.publish(1)
        with contextlib.closing(Server(tmp_path, tensor_parallel_size=ranks, **options)) as server:
            assert server.distance_of(model) < TOLERANCE
            assert_follows(model, weights, server.update, server.distance_of)


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_vl_moe"])
def test_no_embedding_of_an_image_outlives_a_version(model_type, registry, tmp_path):
    from vllm import SamplingParams

    model, processor = tiny(model_type), save_processor(tmp_path)
    options = save_config(model, tmp_path) | cold(registry)
    pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
    image, text = PIL.Image.fromarray(pixels), "t5 <|vision_start|><|image_pad|><|vision_end|> t9"
    prompt = {"prompt": text, "multi_modal_data": {"image": image}}
    with sw.Volume(registry.address) as volume, torch.no_grad():
        weights = volume.share("policy", model)
        weights.publish(1)
        with engine(tmp_path, tensor_parallel_size=2, **options) as llm:
            for version in (2, 3):
                with weights.update(version):
                    for parameter in model.model.visual.parameters():
                        parameter += 0.05 * torch.randn_like(parameter)
                update(llm, version)
                [result] = llm.generate(prompt, SamplingParams(max_tokens=1, logprobs=5))
                inputs = processor(text=text, images=image, return_tensors="pt")
                expected = model(**inputs).logits[0, -1].log_softmax(-1)
                for token, each in result.outputs[0].logprobs[0].items():
                    assert each.logprob == pytest.approx(expected[token].item(), abs=TOLERANCE)
