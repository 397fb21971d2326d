"""Seeded random calls of attention, and the textbook formula in PyTorch to judge them by."""

import math
import random
from dataclasses import dataclass

import torch

LENGTHS = [1, 1, 2, 5, 16, 31, 33, 64, 100, 255, 257, 300, 530, 900]
HEAD_SIZES = [1, 3, 16, 24, 32, 64, 64, 80, 128, 130, 300]


@dataclass
class Case:
    inputs: list
    """Query, key, value and mask."""
    options: dict

    def __str__(self):
        return f"{[None if t is None else (t.dtype, tuple(t.shape), t.stride()) for t in self.inputs]} {self.options}"


def restride(tensor, rng):
    """The same numbers, laid out another way."""
    kind = rng.choice(["contiguous", "contiguous", "permuted", "stepped", "sliced"])
    if kind == "permuted":
        order = rng.sample(range(tensor.ndim), tensor.ndim)
        return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(tensor.ndim)])
    if kind == "stepped" and tensor.ndim:
        return tensor.repeat_interleave(2, -1)[..., ::2]
    if kind == "sliced" and tensor.ndim:
        return torch.cat([torch.zeros_like(tensor[..., :1]), tensor, tensor], -1)[..., 1 : 1 + tensor.shape[-1]]
    return tensor


def partition(total, parts, rng):
    cuts = sorted(rng.randint(0, total) for _ in range(parts - 1))
    return [end - start for start, end in zip([0, *cuts], [*cuts, total], strict=True)]


def random_mask(shape, dtype, rng):
    shape = [length if rng.random() < 0.7 else 1 for length in shape][rng.randint(0, len(shape) - 1) :]
    pattern = rng.choice(["random", "lower", "padded", "blocks"])
    visible = torch.rand(shape) < 0.7
    if pattern == "lower" and len(shape) > 1:
        visible = torch.ones(shape, dtype=torch.bool).tril(rng.randint(-3, 40))
    elif pattern == "padded":
        visible = torch.arange(shape[-1]) >= torch.randint(shape[-1] + 1, [*shape[:-1], 1])
    elif pattern == "blocks":
        visible = (torch.arange(shape[-1]) // 256 + torch.randint(2, [*shape[:-1], 1])) % 2 == 0
    kind = rng.choice(["bool", "bool", "bias", "zeros", "both"])
    if kind == "bool":
        return visible
    numbers = torch.zeros(shape) if kind == "zeros" else torch.randn(shape)
    return (numbers if kind == "bias" else numbers.masked_fill(~visible, -math.inf)).to(dtype)


def random_case(seed, dtype):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    queries, keys, size = rng.choice(LENGTHS), rng.choice(LENGTHS), rng.choice(HEAD_SIZES)
    keys = queries if rng.random() < 0.3 else keys
    value_size = size if rng.random() < 0.6 else rng.choice(HEAD_SIZES)
    batch = rng.choice([[], [1], [2], [2, 3], [1, 4], [1, 6], [2, 1, 2]])
    options = {}

    leading = [[length if rng.random() < 0.85 else 1 for length in batch] for _ in range(3)]
    if batch and rng.random() < 0.4:
        options["enable_gqa"] = True
        divisors = [n for n in range(1, batch[-1] + 1) if batch[-1] % n == 0]
        leading[0][-1], leading[1][-1] = batch[-1], rng.choice(divisors)
        leading[2][-1] = leading[1][-1] if rng.random() < 0.7 else rng.choice(divisors)
        batch = [*torch.broadcast_shapes(*(axes[:-1] for axes in leading)), batch[-1]]
    else:
        batch = list(torch.broadcast_shapes(*leading))
    shapes = [queries, size], [keys, size], [keys, value_size]
    inputs = [restride(torch.randn(axes + shape).to(dtype), rng) for axes, shape in zip(leading, shapes, strict=True)]
    inputs.append(restride(random_mask([*batch, queries, keys], dtype, rng), rng) if rng.random() < 0.45 else None)

    for name, chance, choices in [
        ("is_causal", 0.45, [True]),
        ("window", 0.25, [1, 7, 64, 300]),
        ("scale", 0.25, [0.3 / size, -1 / math.sqrt(size), 0.0, 2 / math.sqrt(size)]),
        ("softcap", 0.2, [1.0, 50.0]),
    ]:
        if rng.random() < chance:
            options[name] = rng.choice(choices)
    if ("is_causal" in options or "window" in options) and rng.random() < 0.5:
        options["causal_offset"] = rng.choice(["end", "end", -3, 17, keys - queries])
    if rng.random() < 0.2:
        options["key_lengths"] = [rng.randint(0, keys) for _ in range(batch[0] if batch else 1)]
    elif rng.random() < 0.2:
        options["sequence_lengths"] = partition(queries, parts := rng.randint(1, 5), rng)
        if keys != queries or rng.random() < 0.5:
            options["key_sequence_lengths"] = partition(keys, parts, rng)
    return Case(inputs, options)


def visible_keys(shape, is_causal=False, causal_offset=0, window=None, **lengths):
    *batch, queries, keys = shape

    def sequence(queries, keys):
        offset = keys - queries if causal_offset == "end" else causal_offset
        distance = torch.arange(queries)[:, None] + offset - torch.arange(keys)
        return (distance.abs() < (window or math.inf)) & ((distance >= 0) | (not is_causal))

    if "sequence_lengths" in lengths:
        own = lengths["sequence_lengths"]
        return torch.block_diag(*map(sequence, own, lengths.get("key_sequence_lengths", own)))
    if "key_lengths" in lengths:
        rows = [torch.nn.functional.pad(sequence(queries, n), (0, keys - n)) for n in lengths["key_lengths"]]
        return torch.stack(rows).view(*batch[:1], *[1] * len(batch[1:]), queries, keys)
    return sequence(queries, keys)


def textbook(query, key, value, mask=None, scale=None, enable_gqa=False, softcap=None, kept=None, **visibility):
    """The output, the log-sum-exp and the weights, with every step in the inputs' own type."""
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores.expand(*torch.broadcast_shapes(scores.shape[:-2], value.shape[:-2]), -1, -1)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    scores = scores.masked_fill(~visible_keys(scores.shape, **visibility), -math.inf)
    blind = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    weights = scores.softmax(-1).masked_fill(blind, 0)
    log_sum_exp = scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    return (weights if kept is None else weights * kept.to(weights.dtype)) @ value, log_sum_exp, weights


def with_gradients(function, inputs, dtype=None):
    """The output and its gradients by each float input, for a fixed random gradient of the output."""
    is_float = [t is not None and t.is_floating_point() for t in inputs]
    inputs = [
        t.detach().to(dtype or t.dtype).requires_grad_() if f else t for t, f in zip(inputs, is_float, strict=True)
    ]
    output = function(*inputs)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output.dtype)
    leaves = [t for t, f in zip(inputs, is_float, strict=True) if f]
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]


def rms(tensor):
    return tensor.double().square().mean().sqrt().item() if tensor.numel() else 0.0


def excess_error(actual, plain, exact):
    """The error over the yardstick: twice the RMS error of plain PyTorch in the same type, or a few last places."""
    assert (actual.shape, actual.dtype) == (plain.shape, plain.dtype)
    allowed = max(2 * rms(plain - exact), 4 * torch.finfo(actual.dtype).eps * rms(exact))
    return rms(actual - exact) / (allowed or 1e-300)
