"""The manual's examples run as they are printed, and its links lead somewhere."""

import contextlib
import os
import re
import signal
import socket
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file

from processes import PATIENCE, run_script

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, *sorted([*ROOT.glob("benchmarks/README.md"), *ROOT.glob("tests/**/README.md")])]

NOT_RUN = {
    "README.md#shardwire:sh": "./dev builds the project, and runs this test",
    "README.md#shardwire:python": "needs vLLM; tests/vllm/test_readme.py runs it",
    "vllm.md#updating-an-engine:sh": "needs vLLM; tests/vllm/test_models.py makes these requests",
    "README.md#reshard-a-checkpoint-over-rdma:sh": "downloads GPT-2, and boots a guest",
    "architecture.md#architecture:text": "a diagram",
    "life-of-a-pull.md#the-messages:text": "a diagram",
    "command-line.md#between-two-hosts:sh": "needs two hosts with RDMA devices",
    "rl-frameworks.md#your-own-loop:sh": "needs vLLM; tests/vllm/test_examples.py runs the example",
    "sglang.md#an-offline-engine:python": "needs SGLang; tests/sglang makes the same call",
    "sglang.md#a-server:sh": "needs SGLang; tests/sglang sends the same request",
    "linking.md#linking:sh": "builds the project; the install stage installs such a build",
    "trainers.md#transformers:python": "torchao logs as it loads; test_checkpoint_names.py runs it",
    "trainers.md#peft:python": "needs peft and a job; tests/trainers makes these calls",
    "trainers.md#megatron-core:python": "needs Megatron-Core; tests/trainers makes these calls",
}
ON_FOUR_RANKS = "weight-sync.md#a-job-of-four-ranks:python"
WITH_A_CHECKPOINT = "command-line.md#serving-and-reading-a-checkpoint:sh"
# The install stage builds and runs these.
EXAMPLES = {"cpp": "*/*.cpp", "c": "*/*.c", "rust": "*/*.rs", "cmake": "*/CMakeLists.txt"}


class Block(NamedTuple):
    name: str
    language: str
    text: str


def tokens_of(page):
    """Yields each token with the anchor that GitHub gives to the heading above it."""
    tokens = MarkdownIt().enable("table").parse(page.read_text())
    anchor = ""
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            anchor = re.sub(r"[^\w -]", "", tokens[index + 1].content.lower()).replace(" ", "-")
        for each in [token, *(token.children or [])]:
            yield anchor, each


BLOCKS = [
    Block(f"{page.name}#{anchor}:{token.info}", token.info, token.content)
    for page in MANUAL
    for anchor, token in tokens_of(page)
    if token.type in ("fence", "code_block")
]


def block_named(name):
    (block,) = [block for block in BLOCKS if block.name == name]
    return block


def each_block(*languages):
    """Leaves out those that are not run, and those with a test of their own."""
    special = {*NOT_RUN, ON_FOUR_RANKS, WITH_A_CHECKPOINT}
    blocks = [each for each in BLOCKS if each.language in languages and each.name not in special]
    return pytest.mark.parametrize("block", blocks, ids=lambda block: block.name)


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def run_shell(script, folder):
    """Stops at the first command that fails, and leaves nothing running."""
    with (folder / "output").open("w+") as output:
        shell = subprocess.Popen(
            ["bash", "-euxc", script],
            cwd=folder,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            shell.wait(PATIENCE)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        assert shell.wait() == 0, (folder / "output").read_text()


def test_every_block_is_checked_or_excused():
    for name in NOT_RUN:
        block_named(name)  # An excuse covers exactly one.
    unchecked = [block for block in BLOCKS if block.language not in ("python", "sh", *EXAMPLES)]
    assert [block.name for block in unchecked if block.name not in NOT_RUN] == []


@each_block("python")
def test_python_runs_by_itself(block):
    run_script(block.text)


def weights_after(source):
    """Runs it, and returns the whole weight on a trainer and the columns on a worker."""
    namespace = {}
    exec(source, namespace)
    if "model" not in namespace:
        return namespace["columns"].tolist()
    namespace["volume"].close()
    return namespace["model"].weight.full_tensor().tolist()


def test_the_job_of_four_ranks_gives_the_workers_their_columns(ranks):
    whole, _, left, right = map(
        torch.tensor, ranks.run(weights_after, block_named(ON_FOUR_RANKS).text)
    )
    assert torch.equal(torch.cat([left, right], dim=1), whole)


@each_block("sh")
def test_commands_succeed(block, tmp_path):
    run_shell(block.text, tmp_path)


def test_the_commands_reshard_a_checkpoint(tmp_path):
    weight = torch.arange(30 * 40.0).reshape(30, 40)
    (tmp_path / "gpt2").mkdir()
    save_file({"wte.weight": weight}, tmp_path / "gpt2/model.safetensors")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    run_shell(block_named(WITH_A_CHECKPOINT).text.replace(":7400", f":{port}"), tmp_path)

    assert torch.equal(load_file(tmp_path / "rank1.safetensors")["wte.weight"], weight[:, 10:20])
    assert torch.equal(load_file(tmp_path / "corner.safetensors")["wte.weight"], weight[10:20, -8:])


@each_block(*EXAMPLES)
def test_c_and_cmake_are_excerpts_of_the_examples_or_compile(block):
    programs = (ROOT / "examples").glob(EXAMPLES[block.language])
    excerpt = " ".join(block.text.split())
    if any(excerpt in " ".join(program.read_text().split()) for program in programs):
        return
    assert block.language == "cpp", "no example has these lines"
    flags = ["-std=c++20", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", f"-I{ROOT}/include"]
    subprocess.run(["c++", *flags, "-xc++", "-"], input=block.text, text=True, check=True)


@each_page(PAGES)
def test_commands_and_flags_exist_even_where_they_are_not_run(page):
    code = [
        token for _, token in tokens_of(page) if token.type == "code_inline" or token.info == "sh"
    ]
    text = "\n".join(token.content for token in code).replace("\\\n", " ")
    for command, rest in re.findall(r"^ *shardwire ([a-z]+)(.*)", text, re.MULTILINE):
        usage = subprocess.check_output(["shardwire", command, "--help"], text=True)
        assert re.search(rf"^(Usage: )?shardwire {command} \[OPTIONS\]", usage, re.MULTILINE)
        assert set(re.findall(r"--[a-z-]+", rest)) <= set(re.findall(r"--[a-z-]+", usage))
    usage = subprocess.check_output([ROOT / "dev", "help"], text=True)
    tasks = re.findall(r"^  (\S+)", usage, re.MULTILINE)
    assert set(re.findall(r"\./dev ([a-z][\w-]*)", text)) <= {*tasks, "help"}


@each_page(PAGES)
def test_links_lead_somewhere(page):
    for _, token in tokens_of(page):
        link = token.attrGet("href") or token.attrGet("src")
        if link is None or "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in dict(tokens_of(target)), link
