"""Run transformer models fast on a CPU, with the reference's answers and the same bits every time."""

from monojog._native import Model, Reply, Stream, __version__

__all__ = ["Model", "Reply", "Stream", "__version__"]
