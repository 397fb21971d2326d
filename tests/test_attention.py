"""Attention through PyTorch and NumPy, against the textbook formula in f64."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import monojog
from attention_cases import excess_error, random_case, textbook, with_gradients
from monojog.torch import scaled_dot_product_attention as attend

NAMES = ["output", "query's gradient", "key's gradient", "value's gradient", "mask's gradient"]
FAST_TYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def check_case(seed, dtype):
    case = random_case(seed, dtype)

    def draw():
        for tensor in case.inputs[:3]:
            tensor.normal_()
        ours = with_gradients(partial(attend, **case.options), case.inputs)
        plain = partial(with_gradients, lambda *inputs: textbook(*inputs, **case.options)[0], case.inputs)
        return ours, plain(dtype), plain(torch.float64)

    # One draw of a tiny call says little about a root mean square, so several are pooled.
    draws = [draw() for _ in range(16 if min(*case.inputs[0].shape[-2:], case.inputs[1].shape[-2]) < 16 else 1)]
    for index, name in enumerate(NAMES[: len(draws[0][0])]):
        pooled = (torch.stack([results[index] for results in source]) for source in zip(*draws, strict=True))
        assert excess_error(*pooled) <= 1, f"{name}, seed {seed}: {case}"


@FAST_TYPES
@pytest.mark.parametrize("seed", range(120))
def test_random_calls_meet_the_yardstick(seed, dtype):
    check_case(seed, dtype)


@pytest.mark.parametrize("size", [80, 256])
def test_one_query_is_as_accurate_with_transposed_keys(size):
    torch.manual_seed(0)
    query, key, value = torch.randn(256, 1, size), torch.randn(256, 200, size), torch.randn(256, 200, size)
    types = (torch.float32, torch.float64)
    plain, exact = (textbook(query.to(t), key.to(t), value.to(t), None, scale=0.25)[0] for t in types)
    assert excess_error(attend(query, key.mT.contiguous().mT, value, scale=0.25), plain, exact) <= 1


@pytest.mark.large
@FAST_TYPES
def test_many_more_random_calls(dtype):
    for seed in range(120, 1200):
        check_case(seed, dtype)


@pytest.mark.parametrize("seed", range(200, 240))
def test_f64_with_the_log_sum_exp_and_the_weights(seed):
    case = random_case(seed, torch.float64)

    def loss(function, *inputs):
        output, log_sum_exp = function(*inputs, **case.options)[:2]
        return output + log_sum_exp.nan_to_num(neginf=0)[..., None]

    exact = with_gradients(partial(loss, textbook), case.inputs)
    rows = [0, -1, case.inputs[0].shape[-2] // 2]
    _, log_sum_exp, weights = textbook(*case.inputs, **case.options)
    for dtype, tolerance in [(torch.float64, 1e-11), (torch.float32, 1e-4)]:
        close = partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance, check_dtype=False)
        close(with_gradients(partial(loss, partial(attend, return_lse=True)), case.inputs, dtype), exact)
        inputs = [t.to(dtype) for t in case.inputs[:3]] + case.inputs[3:]
        found = attend(*inputs, **case.options, return_lse=True, return_weights=rows)
        close(found[1:], (log_sum_exp, weights[..., rows, :]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_thread_count_changes_no_bit(dtype):
    cases = [random_case(seed, dtype) for seed in range(300, 340)]
    for heads, queries, keys in [(1, 2100, 2100), (3, 1000, 700), (1, 3, 5000)]:
        cases.append(random_case(0, dtype))
        cases[-1].inputs = [torch.randn(2, heads, n, 32).to(dtype) for n in (queries, keys, keys)]
        cases[-1].inputs.append(torch.randn(queries, keys).to(dtype) if heads > 1 else None)
        cases[-1].options = {"is_causal": True, "causal_offset": "end"}
    for case in cases:
        results = []
        for threads in [1, 2, 7]:
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            results.append(with_gradients(partial(attend, dropout_p=0.1, **case.options), case.inputs))
        torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0, msg=str(case))


@FAST_TYPES
def test_dropout_is_the_same_in_both_passes_and_follows_the_seed(dtype):
    inputs = [torch.randn(2, heads, n, 48).to(dtype) for heads, n in [(4, 150), (2, 400), (2, 400)]]

    def seeded(*tensors, seed=3):
        torch.manual_seed(seed)
        return attend(*tensors, dropout_p=0.25, enable_gqa=True)

    def pattern(seed):
        zeros = [torch.zeros_like(t, dtype=torch.float64) for t in inputs[:2]]
        return seeded(*zeros, torch.eye(400, dtype=torch.float64).expand(2, 2, -1, -1), seed=seed) > 0

    kept = pattern(3)
    assert abs(kept.double().mean() - 0.75) < 0.003
    for other in [pattern(4), *(kept.roll(1, axis) for axis in range(4))]:
        assert abs((kept & other).double().mean() - 0.75**2) < 0.004

    def reference(*tensors):
        return textbook(*tensors, enable_gqa=True, kept=kept / 0.75)[0]

    plain, exact = (with_gradients(reference, inputs, d) for d in (dtype, torch.float64))
    for results in zip(with_gradients(seeded, inputs), plain, exact, NAMES, strict=False):
        assert excess_error(*results[:3]) <= 1, results[3]
    assert not torch.equal(*(attend(*inputs, dropout_p=0.25, enable_gqa=True) for _ in range(2)))
    assert not attend(*inputs, dropout_p=1.0, enable_gqa=True).any()


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.5}, {"attn_mask": torch.randn(3, 20, 30)}])
def test_the_arguments_mean_what_they_do_in_pytorch(options):
    inputs = torch.randn(3, 3, 20, 8), torch.randn(1, 3, 30, 8), torch.randn(3, 1, 30, 5)
    expected = F.scaled_dot_product_attention(*inputs, **options)
    torch.testing.assert_close(attend(*inputs, **options), expected)
    arrays = {name: np.asarray(given) if name == "attn_mask" else given for name, given in options.items()}
    torch.testing.assert_close(torch.from_numpy(monojog.attention(*map(np.asarray, inputs), **arrays)), expected)


def test_causal_alignment_and_grouped_heads():
    query, value = np.zeros((1, 1), "f4"), np.array([[1], [2], [3]], "f4")
    assert monojog.attention(query, value, value, is_causal=True) == 1
    assert monojog.attention(query, value, value, is_causal=True, causal_offset="end") == 2
    value = np.arange(2, dtype="f4").reshape(2, 1, 1)
    assert monojog.attention(np.zeros((6, 1, 1), "f4"), value, value, enable_gqa=True).ravel().tolist() == [
        0,
        0,
        0,
        1,
        1,
        1,
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_hidden_rows_are_zero_and_very_negative_ones_are_not_hidden(dtype):
    inputs = [torch.randn(n, 8).to(dtype) for n in (3, 600, 600)]
    mask = torch.zeros(3, 600, dtype=dtype)
    mask[0], mask[1], mask[2, :512] = -math.inf, torch.finfo(dtype).min, -math.inf
    ours = with_gradients(attend, [*inputs, mask])
    assert not ours[0][0].any()
    plain = with_gradients(lambda *t: textbook(*t)[0], [*inputs, mask])
    torch.testing.assert_close(ours, plain, **({"rtol": 0.02, "atol": 0.02} if dtype == torch.bfloat16 else {}))


@pytest.mark.parametrize("shape", [(0, 3, 4, 5, 6), (2, 0, 4, 5, 6), (2, 3, 0, 5, 6), (2, 3, 4, 0, 6), (2, 3, 4, 5, 0)])
def test_empty_axes(shape):
    heads, queries, keys, size, value_size = shape
    inputs = [torch.randn(heads, *axes) for axes in [(queries, size), (keys, size), (keys, value_size)]]
    expected = with_gradients(lambda *t: textbook(*t, scale=1)[0], inputs)
    torch.testing.assert_close(with_gradients(partial(attend, scale=1), inputs), expected)


def test_f16_scores_may_pass_its_range():
    large = torch.full((4, 128), 100.0, dtype=torch.float16)
    assert torch.equal(attend(large, large, large), large)


def test_nan_in_hidden_keys_spares_the_output_and_in_padding_the_gradients_too():
    query, key, value = (torch.randn(2, 40, 8) for _ in range(3))
    expected = attend(query, key[:, :30], value[:, :30])
    key[:, 30:] = math.nan
    for mask in [torch.arange(40) < 30, (torch.arange(40) < 30).float().log()]:
        torch.testing.assert_close(attend(query, key.roll(5, 1), value.roll(5, 1), mask.roll(5)), expected)
    assert attend(query, key, value, is_causal=True).isnan().any(-1).tolist() == [[False] * 30 + [True] * 10] * 2
    value[:, 30:] = math.nan
    results = with_gradients(partial(attend, key_lengths=torch.tensor([30, 30])), [query, key, value])
    torch.testing.assert_close(results[0], expected)
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_numpy_views_and_gradients(dtype):
    random = np.random.default_rng(0)
    views = [random.normal(size=(2, 70, 32)).astype(dtype)[::-1, ::-1, ::step] for step in (1, -1, 2)]
    views.append(np.broadcast_to(random.normal(size=70)[::-1], (70, 70)))
    copies, upstream = [view.copy() for view in views], random.normal(size=(2, 70, 16)).astype(dtype)
    output, backward = monojog.attention_vjp(*views, is_causal=True, threads=2)
    np.testing.assert_array_equal(output, monojog.attention(*copies, is_causal=True))

    tensors = [torch.from_numpy(copy).requires_grad_() for copy in copies]
    attend(*tensors, is_causal=True).backward(torch.from_numpy(upstream))
    for gradient, tensor in zip(backward(upstream), tensors, strict=True):
        np.testing.assert_array_equal(gradient, tensor.grad.numpy(), strict=True)

    _, log_sum_exp, weights = monojog.attention(*views, return_lse=True, return_weights=True)
    expected = textbook(*(tensor.detach().double() for tensor in tensors))
    np.testing.assert_allclose(log_sum_exp, expected[1], rtol=1e-5)
    np.testing.assert_allclose(weights, expected[2], rtol=1e-4)
    assert np.array_equal(*(monojog.attention(*views, dropout_p=0.5, seed=1) for _ in range(2)))


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key": (2, 4, 7, 9)}, ValueError, r"head size.*query.*\[2, 4, 5, 8\].*key \[2, 4, 7, 9\]"),
        ({"value": (2, 4, 6, 8)}, ValueError, r"same length.*\[2, 4, 7, 8\].*value \[2, 4, 6, 8\]"),
        ({"key": (3, 4, 7, 8)}, ValueError, "do not broadcast"),
        ({"key": (2, 2, 7, 8)}, ValueError, "enable_gqa"),
        ({"key": (2, 3, 7, 8), "enable_gqa": True}, ValueError, "must divide"),
        ({"query": (8,)}, ValueError, "two axes"),
        ({"attn_mask": (2, 5, 7)}, ValueError, r"attn_mask.*\[2, 5, 7\].*\[2, 4, 5, 7\]"),
        ({"attn_mask": np.ones((5, 7), int)}, TypeError, "attn_mask.*int64.*mask != 0"),
        ({"key": np.ones((2, 4, 7, 8))}, TypeError, "f32, f64 and f32"),
        ({"value": np.ones((2, 4, 7, 8), "i4")}, TypeError, "value.*int32"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p"),
        ({"scale": math.nan}, ValueError, "scale"),
        ({"softcap": 0}, ValueError, "softcap"),
        ({"window": 0}, ValueError, "window"),
        ({"causal_offset": 2}, ValueError, "causal"),
        ({"causal_offset": "start", "is_causal": True}, TypeError, "causal_offset"),
        ({"key_lengths": [7]}, ValueError, r"key_lengths.*\[1\].*\[2\]"),
        ({"key_lengths": [7, 8]}, ValueError, "key_lengths holds 8"),
        ({"key_lengths": [7, -1]}, ValueError, "key_lengths"),
        ({"sequence_lengths": [2, 3]}, ValueError, "add up"),
        ({"return_weights": [5]}, ValueError, "row 5 of 5"),
        ({"return_weights": [True, False]}, TypeError, "bools"),
        ({"causal": True}, TypeError, "causal"),
    ],
)
def test_a_wrong_argument_is_named(library, change, error, message):
    arguments = {"query": (2, 4, 5, 8), "key": (2, 4, 7, 8), "value": (2, 4, 7, 8)} | change
    arguments = {name: np.ones(given, "f4") if isinstance(given, tuple) else given for name, given in arguments.items()}
    if library == "torch":
        arguments = {name: torch.from_numpy(a) if isinstance(a, np.ndarray) else a for name, a in arguments.items()}
    with pytest.raises(error, match=message):
        (attend if library == "torch" else monojog.attention)(**arguments)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("repeated", [0, 1, 2], ids=["query", "key", "value"])
def test_an_axis_of_stride_zero(repeated, axis):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 70, 32) for _ in range(3)]
    inputs[repeated] = inputs[repeated].narrow(axis, 0, 1).expand(2, 70, 32)
    exact = with_gradients(lambda *t: textbook(*t)[0], [t.contiguous() for t in inputs], torch.float64)
    torch.testing.assert_close(with_gradients(attend, inputs), exact, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("queries", [1, 40])
def test_f16_sums_of_values_may_pass_its_range(queries):
    query, key = (torch.zeros(count, 64, dtype=torch.float16) for count in (queries, 1000))
    value = torch.full((1000, 64), 3000.0, dtype=torch.float16)
    torch.testing.assert_close(attend(query, key, value), value[:queries])
