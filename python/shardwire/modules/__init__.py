"""A module's tensors as Parts, for adapters that choose or change some before they are shared."""

from shardwire.modules._parts import boxes, checkpoint_parts, computed, live_parts

__all__ = ["boxes", "checkpoint_parts", "computed", "live_parts"]
