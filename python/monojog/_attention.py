"""Attention on NumPy arrays."""

import secrets
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypedDict, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monojog import _native
from monojog._threads import team

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array: TypeAlias = NDArray[Any]
Offset: TypeAlias = int | Literal["end"]
Lengths: TypeAlias = Any
"""Integers in a list, an array or a tensor."""
Rows: TypeAlias = bool | Sequence[int] | None
Options: TypeAlias = tuple[
    float, bool, float | None, bool, Offset, int | None, float | None, int, Lengths, Lengths, Lengths
]
"""dropout_p, is_causal, scale, enable_gqa, causal_offset, window, softcap, seed, and the three kinds of lengths."""


class _More(TypedDict, total=False):
    causal_offset: Offset
    window: int | None
    key_lengths: Lengths
    sequence_lengths: Lengths
    key_sequence_lengths: Lengths
    softcap: float | None
    seed: int | None
    threads: int | None


class Gradients(NamedTuple):
    """Each has its input's shape. There is none for a bool mask or for no mask."""

    query: Array
    key: Array
    value: Array
    attn_mask: Array | None


def chosen_rows(rows: Rows, queries: int) -> Sequence[int] | None:
    if rows is None or rows is False:
        return None
    return range(queries) if rows is True else rows


def _allocate(like: Array, shape: tuple[int, ...], dtype: str | None) -> Array:
    return np.empty(shape, dtype or like.dtype)


def _inputs(*arrays: ArrayLike | None) -> tuple[Any, ...]:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(arrays[0], torch.Tensor):
        raise TypeError("query is a torch.Tensor; use monojog.torch.scaled_dot_product_attention")
    return (*map(np.asarray, arrays[:3]), None if arrays[3] is None else np.asarray(arrays[3]))


def _seed(seed: int | None, dropout_p: float) -> int:
    return secrets.randbits(64) if seed is None and dropout_p else seed or 0


@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    return_lse: Literal[False] = False,
    return_weights: None = None,
    **more: "Unpack[_More]",
) -> Array: ...
@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    return_lse: bool = False,
    return_weights: Rows = None,
    **more: "Unpack[_More]",
) -> Any: ...
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    causal_offset: Offset = 0,
    window: int | None = None,
    key_lengths: Lengths = None,
    sequence_lengths: Lengths = None,
    key_sequence_lengths: Lengths = None,
    softcap: float | None = None,
    seed: int | None = None,
    return_lse: bool = False,
    return_weights: Rows = None,
    threads: int | None = None,
) -> Any:
    """softmax(query @ key.T * scale + attn_mask) @ value, as PyTorch's `scaled_dot_product_attention` has it.

    query is [..., L, E], key is [..., S, E] and value is [..., S, Ev]; the result is [..., L, Ev]. In a bool mask, True
    means attend. A query that sees no key gets zeros.

    More options, all by keyword:
        causal_offset: query i stands at key i + offset; "end" puts the last query at the last key.
        window: hides the keys this many places or more from the query's position.
        key_lengths: for each index of the first axis, how many keys are real.
        sequence_lengths, key_sequence_lengths: the lengths of sequences packed end to end.
        softcap: each score becomes softcap * tanh(score / softcap).
        seed: makes dropout repeatable.
        return_lse: also returns each row's log-sum-exp, [..., L].
        return_weights: also returns the weights of these query rows, or of all if True, [..., rows, S].
        threads: how many threads to use.
    """
    inputs, lengths = _inputs(query, key, value, attn_mask), (key_lengths, sequence_lengths, key_sequence_lengths)
    options = dropout_p, is_causal, scale, enable_gqa, causal_offset, window, softcap, _seed(seed, dropout_p), *lengths
    output, sums = _native.forward(inputs, options, bool(return_lse), _allocate, team(threads))
    results = [output]
    if return_lse:
        with np.errstate(divide="ignore"):
            results.append((sums[..., 0] + np.log(sums[..., 1])).astype("f8" if output.itemsize == 8 else "f4"))
    if (rows := chosen_rows(return_weights, output.shape[-2])) is not None:
        results.append(_native.weights(inputs, options, rows, _allocate, team(threads)))
    return output if len(results) == 1 else tuple(results)


def attention_vjp(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    causal_offset: Offset = 0,
    window: int | None = None,
    key_lengths: Lengths = None,
    sequence_lengths: Lengths = None,
    key_sequence_lengths: Lengths = None,
    softcap: float | None = None,
    seed: int | None = None,
    threads: int | None = None,
) -> tuple[Array, Callable[[ArrayLike], Gradients]]:
    """The output of `attention`, and a function from the loss's gradient by that output to its gradients by the inputs.

    It takes the arguments of `attention`, but for `return_lse` and `return_weights`. The inputs and the output are
    borrowed, so they must not change until the function has been called.
    """
    inputs, lengths = _inputs(query, key, value, attn_mask), (key_lengths, sequence_lengths, key_sequence_lengths)
    options = dropout_p, is_causal, scale, enable_gqa, causal_offset, window, softcap, _seed(seed, dropout_p), *lengths
    output, sums = _native.forward(inputs, options, True, _allocate, team(threads))
    mask = inputs[3]
    wanted = True, True, True, mask is not None and mask.dtype != bool

    def backward(output_gradient: ArrayLike) -> Gradients:
        upstream = output, sums, np.asarray(output_gradient), None
        by_query, by_key, by_value, by_mask = _native.backward(
            inputs, options, upstream, wanted, _allocate, team(threads)
        )
        return Gradients(by_query, by_key, by_value, by_mask.astype(mask.dtype, copy=False) if wanted[3] else None)

    return output, backward
