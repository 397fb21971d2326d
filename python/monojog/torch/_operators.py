"""The passes as PyTorch operators, which is how `torch.compile`, `torch.export` and tracing see them."""

from typing import Any

import torch
from torch import Tensor

from monojog._attention import Options
from monojog.torch import _passes

# An operator's arguments are flat: the inputs, then the options, of which the seed and the lengths are tensors.
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, bool is_causal, float? scale, "
    "bool enable_gqa, SymInt? causal_offset, SymInt? window, float? softcap, Tensor? seed, Tensor? key_lengths, "
    "Tensor? sequence_lengths, Tensor? key_sequence_lengths"
)


def flatten(inputs: _passes.Inputs, options: Options, seed: Tensor | None) -> tuple[Any, ...]:
    if options[4] is None:
        raise TypeError('causal_offset must be an integer or "end"')
    offset = None if isinstance(options[4], str) and options[4] == "end" else options[4]
    lengths = (None if given is None else torch.as_tensor(given) for given in options[8:])
    return *inputs, *options[:4], offset, *options[5:7], seed, *lengths


def _unflatten(arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    offset, window, softcap, seed = arguments[8:12]
    rest = "end" if offset is None else offset, window, softcap, 0 if seed is None else int(seed)
    return arguments[:4], (*arguments[4:8], *rest, *arguments[12:])


def _batch(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    query, key, value = (tensor.shape[:-2] for tensor in arguments[:3])
    if arguments[7]:
        key, value = ((*axes[:-1], 1) if axes else axes for axes in (key, value))
    return tuple(torch.broadcast_shapes(query, key, value))


@torch.library.custom_op("monojog::attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)")
def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _passes.forward(*_unflatten(arguments), keep_sums=True)


@forward.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    query, _, value = arguments[:3]
    rows = *_batch(arguments), query.shape[-2]
    return _passes.allocate(query, (*rows, value.shape[-1]), None), _passes.allocate(query, (*rows, 2), "float64")


@torch.library.custom_op("monojog::attention_weights", mutates_args=(), schema=f"(Tensor rows, {_ARGUMENTS}) -> Tensor")
def weights(rows: Tensor, *arguments: Any) -> Tensor:
    return _passes.weights(*_unflatten(arguments), rows=rows.tolist())


@weights.register_fake
def _(rows: Tensor, *arguments: Any) -> Any:
    query, key = arguments[:2]
    return query.new_empty((*_batch(arguments), rows.shape[0], key.shape[-2]), dtype=_passes.sum_dtype(query))


@torch.library.custom_op(
    "monojog::attention_backward",
    mutates_args=(),
    schema=f"(Tensor output, Tensor sums, Tensor? by_output, Tensor? by_sums, bool[] wanted, {_ARGUMENTS}) -> Tensor[]",
)
def backward(output: Tensor, sums: Tensor, by_output: Any, by_sums: Any, wanted: list[bool], *arguments: Any) -> Any:
    inputs, options = _unflatten(arguments)
    gradients = _passes.backward(inputs, options, (output, sums), (by_output, by_sums), wanted)
    return [gradient for gradient in gradients if gradient is not None]


@backward.register_fake
def _(output: Tensor, sums: Tensor, by_output: Any, by_sums: Any, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    gradients = [_passes.allocate(arguments[i], arguments[i].shape, None) for i in range(3) if wanted[i]]
    return gradients + ([arguments[3].new_empty(arguments[3].shape)] if wanted[3] else [])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:4], *inputs[11:])
    ctx.plain = inputs[4:11]


def _differentiate(ctx: Any, by_output: Tensor, by_sums: Tensor) -> tuple[Tensor | None, ...]:
    output, sums, *tensors = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[:4])
    found = iter(backward(output, sums, by_output, by_sums, wanted, *tensors[:4], *ctx.plain, *tensors[4:]))
    return tuple(next(found) if is_wanted else None for is_wanted in ctx.needs_input_grad)


forward.register_autograd(_differentiate, setup_context=_keep)
