"""AMD MIGraphX: its builder, its C binding and its runner."""

from qfx.engines.migraphx.engine import MIGraphX, MxrFile

__all__ = ["MIGraphX", "MxrFile"]
