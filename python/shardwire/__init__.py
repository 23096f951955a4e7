"""Moves slices of sharded tensors between processes, one-sidedly and without copies."""

from shardwire import _native, integrations, layouts, modules
from shardwire._bootstrap import Job, bootstrap
from shardwire._client import Client
from shardwire._endpoint import Batch, Endpoint, Notification, Region, RemoteRegion, StridedCopy
from shardwire._errors import (
    AuthFailed,
    Cancelled,
    Error,
    Incomplete,
    InvalidArgument,
    KeyNotFound,
    LimitExceeded,
    PeerLost,
    Timeout,
    Unsupported,
    VerifyFailed,
    VersionRevoked,
)
from shardwire._for_keys import ForKeys, TensorType
from shardwire._handle import Handle
from shardwire._metrics import Metric, prometheus_text
from shardwire._parts import Part, Staged
from shardwire._quantize import BlockFP8
from shardwire._queue import Completion, Queue
from shardwire._registry import Registry
from shardwire._results import Fetched, KeyInfo, Report, ShardInfo, SourceTraffic, Traffic
from shardwire._share import Share
from shardwire._slices import AnySlice, FlatSlice, MeshSlice, Slice, local_shape
from shardwire._subscription import Subscription
from shardwire._survey import (
    Gap,
    ModelInfo,
    RankInfo,
    ReaderInfo,
    RunInfo,
    Survey,
    VersionInfo,
    VolumeInfo,
)
from shardwire._volume import Volume

__version__: str = _native.VERSION

__all__ = [
    "AnySlice",
    "AuthFailed",
    "Batch",
    "BlockFP8",
    "Cancelled",
    "Client",
    "Completion",
    "Endpoint",
    "Error",
    "Fetched",
    "FlatSlice",
    "ForKeys",
    "Gap",
    "Handle",
    "Incomplete",
    "InvalidArgument",
    "Job",
    "KeyInfo",
    "KeyNotFound",
    "LimitExceeded",
    "MeshSlice",
    "Metric",
    "ModelInfo",
    "Notification",
    "Part",
    "PeerLost",
    "Queue",
    "RankInfo",
    "ReaderInfo",
    "Region",
    "Registry",
    "RemoteRegion",
    "Report",
    "RunInfo",
    "ShardInfo",
    "Share",
    "Slice",
    "SourceTraffic",
    "Staged",
    "StridedCopy",
    "Subscription",
    "Survey",
    "TensorType",
    "Timeout",
    "Traffic",
    "Unsupported",
    "VerifyFailed",
    "VersionInfo",
    "VersionRevoked",
    "Volume",
    "VolumeInfo",
    "bootstrap",
    "integrations",
    "layouts",
    "local_shape",
    "modules",
    "prometheus_text",
]

# Pickles and tracebacks then name no private module, which a later release may rename.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
del _name
