import os
import sys
from pathlib import Path

_FOLDERS = [str(Path(__file__).parent / "platform"), str(Path(__file__).parent)]

# Before verl loads, and for every process that Ray starts.
sys.path += [*_FOLDERS, str(Path(__file__).parents[1] / "python")]
os.environ.update(
    PYTHONPATH=os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), *_FOLDERS]),
    RAY_USAGE_STATS_ENABLED="0",
    VERL_USE_EXTERNAL_MODULES="verl_on_cpu",
    VERL_PLATFORM="cpu",
    VERL_ENGINE_DEVICE="cuda",  # The name under which verl registers its FSDP engine.
    VERL_ENGINE_VENDOR="nvidia",
)
