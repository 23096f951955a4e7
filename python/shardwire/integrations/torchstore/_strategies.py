"""torchstore's strategies, which choose a process to hold each value. Here that is the putter."""


class TorchStoreStrategy:
    """Accepted for torchstore's sake. Each value stays in the process that put it."""

    def __init__(self, default_transport_type: object = None) -> None:
        self.default_transport_type = default_transport_type
        """Has no effect: shardwire chooses the transport."""


class LocalRankStrategy(TorchStoreStrategy):
    """In torchstore, a storage volume for each rank."""


class HostStrategy(TorchStoreStrategy):
    """In torchstore, a storage volume for each host."""


class ControllerStorageVolumes(TorchStoreStrategy):
    """In torchstore, one storage volume."""
