"""`serve` and `get` against the files that safetensors and transformers write and read."""

import contextlib
import itertools
import json
import re
import shutil
import struct
import subprocess

import pytest
import safetensors
import safetensors.torch
import torch
import transformers

import shardwire as sw
from processes import PATIENCE
from tensors import identical, random_bits


@contextlib.contextmanager
def served(registry, path, *options):
    command = ["shardwire", "serve", path, "--name", "m", "--registry", registry.address, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert "ready" in server.stdout.readline()
            yield
        finally:
            server.terminate()


def get(registry, name, path, *options):
    command = ["shardwire", "get", name, "--registry", registry.address, "-o", path, *options]
    subprocess.run(command, check=True, timeout=PATIENCE)
    return path


def file_of(dtype, shape, data):
    header = json.dumps({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}})
    return struct.pack("<Q", len(header)) + header.encode() + data


def dtypes_of_safetensors():
    """The library lists them only in this error."""
    with pytest.raises(safetensors.SafetensorError) as refusal:
        safetensors.deserialize(file_of("?", [], b""))
    return re.findall(r"`(\w+)`", str(refusal.value))


@pytest.mark.parametrize("dtype", dtypes_of_safetensors())
def test_every_dtype_of_safetensors_reshards(registry, tmp_path, dtype):
    bits = 8 if dtype == "BOOL" else int(re.search(r"\d+", dtype)[0])
    rows = random_bits((6, 2 * bits), torch.uint8)
    (tmp_path / "in").write_bytes(file_of(dtype, [6, 16], rows.numpy().tobytes()))
    by_rows = (tmp_path / "in", "--layout", "2:S(0)", "--rank")
    with served(registry, *by_rows, "0"), served(registry, *by_rows, "1"):
        out = get(registry, "m", tmp_path / "out", "--layout", "4:S(1)", "--rank", "1")
    want = {"dtype": dtype, "shape": [6, 4], "data": rows.chunk(4, dim=1)[1].numpy().tobytes()}
    assert safetensors.deserialize(out.read_bytes()) == [("w", want)]


def test_files_agree_with_torch_tensors(registry, volume, client, tmp_path):
    names = ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"]
    state = {n: random_bits((4, 6), getattr(torch, n)) for n in names if hasattr(torch, n)}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    got = {name: random_bits((4, 3), tensor.dtype) for name, tensor in state.items()}
    parts = [sw.layouts.sharded(*item, dim=1, rank=1, world_size=2) for item in got.items()]
    with served(registry, tmp_path):
        client.subscribe("m", parts).pull()
    volume.share("again", got).publish(1)
    written = safetensors.torch.load_file(get(registry, "again", tmp_path / "out"))
    for name, tensor in state.items():
        want = tensor.view(torch.uint8)[:, 3:].contiguous().view(tensor.dtype)
        assert identical(got[name], want)
        assert identical(written[name], want)


def tiny_llama():
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return transformers.LlamaForCausalLM(config)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    """For each way of saving, a folder with another model."""
    root = tmp_path_factory.mktemp("saves")
    tiny_llama().save_pretrained(root / "single")
    tiny_llama().save_pretrained(root / "sharded", max_shard_size="1KB")
    tiny_llama().save_pretrained(root / "variant", variant="fp16")
    for way in ("named", "other", "pickled"):
        (root / way).mkdir()
    for way in ("named", "other"):
        safetensors.torch.save_file(tiny_llama().state_dict(), root / way / f"{way}.safetensors")
    torch.save(tiny_llama().state_dict(), root / "pickled/pytorch_model.bin")
    config = json.loads((root / "single/config.json").read_text())
    config["transformers_weights"] = "named.safetensors"
    (root / "named/config.json").write_text(json.dumps(config))
    return root


def check_serves_what_transformers_loads(registry, client, folder):
    want, got = transformers.LlamaForCausalLM.from_pretrained(folder), tiny_llama()
    with served(registry, folder):
        client.subscribe("m", got).pull()
    for key, tensor in want.state_dict().items():
        assert identical(got.state_dict()[key], tensor), key


WAYS = ("single", "sharded", "pickled", "named")


@pytest.mark.parametrize(
    "ways", [ways for n in range(1, 5) for ways in itertools.combinations(WAYS, n)], ids="+".join
)
def test_a_folder_of_several_saves(registry, client, saves, tmp_path, ways):
    for way in ("variant", "other", *ways):
        shutil.copytree(saves / way, tmp_path, dirs_exist_ok=True)
    if ways != ("pickled",):
        check_serves_what_transformers_loads(registry, client, tmp_path)
        return
    (tmp_path / "model.fp16.safetensors").unlink()
    command = ["shardwire", "serve", tmp_path, "--name", "m", "--registry", registry.address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1
    assert "convert pytorch_model.bin" in done.stderr


def test_a_broken_link_is_no_file(registry, client, saves, tmp_path):
    shutil.copytree(saves / "sharded", tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").symlink_to("gone")
    check_serves_what_transformers_loads(registry, client, tmp_path)


def test_an_index_only_chooses_the_files(registry, client, saves, tmp_path):
    shutil.copy(saves / "single/config.json", tmp_path)
    first, last = tiny_llama().state_dict(), tiny_llama().state_dict()
    del last["lm_head.weight"]
    safetensors.torch.save_file(first, tmp_path / "a.safetensors")
    safetensors.torch.save_file(last, tmp_path / "b.safetensors")
    listed = {"model.embed_tokens.weight": "a.safetensors", "model.norm.weight": "b.safetensors"}
    index = {"metadata": {}, "weight_map": listed}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    check_serves_what_transformers_loads(registry, client, tmp_path)


def test_transformers_loads_what_get_writes(registry, volume, tmp_path):
    model = tiny_llama()
    model.config.save_pretrained(tmp_path)
    volume.share("m", model).publish(1)
    get(registry, "m", tmp_path / "model.safetensors")
    loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path).state_dict()
    for key, tensor in model.state_dict().items():
        assert identical(loaded[key], tensor), key
