"""Transformer models and attention, fast on a CPU, with the reference's answers and the same bits every time."""

from typing import TYPE_CHECKING

from monojog._native import Inspection, Model, Reply, Stream, __version__, convert
from monojog._train import train

if TYPE_CHECKING:
    from monojog._attention import Gradients, attention, attention_vjp
else:

    def __getattr__(name: str) -> object:
        """NumPy takes longer to import than a small model takes to answer, so what needs it is loaded on first use."""
        if name not in __all__:
            raise AttributeError(f"module 'monojog' has no attribute {name!r}")
        from monojog import _attention

        return globals().setdefault(name, getattr(_attention, name))

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Gradients",
    "Inspection",
    "Model",
    "Reply",
    "Stream",
    "__version__",
    "attention",
    "attention_vjp",
    "convert",
    "train",
]
