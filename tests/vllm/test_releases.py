import subprocess
import sys

AS_ANOTHER_RELEASE = """
import importlib.metadata as metadata, pytest, shardwire as sw
real = metadata.version
metadata.version = lambda name: "0.37.1" if name == "vllm" else real(name)

from vllm.config import LoadConfig
from vllm.config.weight_transfer import WeightTransferConfig
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.model_executor.model_loader import get_model_loader
from vllm.plugins import load_general_plugins

load_general_plugins()
get_model_loader(LoadConfig(load_format="auto"))
with pytest.raises(sw.Unsupported, match="fits vllm 0.36, but 0.37.1 is installed"):
    get_model_loader(LoadConfig(load_format="shardwire"))
with pytest.raises(sw.Unsupported, match="fits vllm 0.36"):
    WeightTransferEngineFactory.create_engine(WeightTransferConfig("shardwire"), None, None, None)
"""


def test_another_release_runs_as_before_and_refuses_only_shardwire():
    assert subprocess.run([sys.executable, "-c", AS_ANOTHER_RELEASE]).returncode == 0
