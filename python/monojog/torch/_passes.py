"""The native passes on tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from monojog import _native
from monojog._attention import Options
from monojog._threads import team

Inputs = tuple[Tensor, Tensor, Tensor, Tensor | None]


def allocate(like: Tensor, shape: tuple[int, ...], dtype: str | None) -> Tensor:
    """Results keep their input's order of axes in memory, so that a caller's transpose back is free."""
    if dtype is not None:
        return like.new_empty(shape, dtype=getattr(torch, dtype))
    return torch.empty_like(like) if like.shape == shape and like.stride(-1) == 1 else like.new_empty(shape)


def sum_dtype(query: Tensor) -> torch.dtype:
    return torch.float64 if query.dtype == torch.float64 else torch.float32


def forward(inputs: Inputs, options: Options, keep_sums: bool) -> tuple[Tensor, Any]:
    """The output, and if asked each row's largest score and total weight."""
    return _native.forward(inputs, options, keep_sums, allocate, team())


def weights(inputs: Inputs, options: Options, rows: Sequence[int]) -> Tensor:
    result: Tensor = _native.weights(inputs, options, rows, allocate, team())
    return result


def backward(
    inputs: Inputs, options: Options, results: Sequence[Tensor], gradients: Sequence[Any], wanted: Sequence[bool]
) -> list[Any]:
    """`gradients` are by the `results` of `forward`. The largest score stands for the whole log-sum-exp."""
    (output, sums), (by_output, by_sums) = results, gradients
    if by_output is None or by_output._is_zerotensor():
        by_output = output.new_zeros(()).expand_as(output)
    by_lse = None if by_sums is None else by_sums[..., 0].contiguous()
    found = _native.backward(inputs, options, (output, sums, by_output, by_lse), wanted, allocate, team())
    if wanted[3] and inputs[3] is not None:
        found[3] = found[3].to(inputs[3].dtype)
    return found
