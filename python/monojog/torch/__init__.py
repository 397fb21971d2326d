"""Monojog's attention for PyTorch.

Importing this also registers `attn_implementation="monojog"` with transformers, if that is installed.
"""

from monojog.torch import _transformers
from monojog.torch._function import scaled_dot_product_attention

__all__ = ["scaled_dot_product_attention"]

_transformers.register()
