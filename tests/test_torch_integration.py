"""Autocast, compilation and transformers."""

from functools import partial

import pytest
import torch
import transformers
from torch.autograd import forward_ad
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from attention_cases import with_gradients
from checkpoints import BENGALI, ENGLISH, gpt2_config, llama_config
from monojog.torch import _operators
from monojog.torch import scaled_dot_product_attention as attend

SMALL = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def projections(tokens=20):
    return [torch.randn(2, tokens, heads, 16).transpose(1, 2) for heads in (4, 2, 2)] + [torch.randn(tokens, tokens)]


def test_autocast():
    inputs = projections()
    with torch.autocast("cpu", torch.bfloat16):
        results = with_gradients(partial(attend, enable_gqa=True), inputs)
    assert [result.dtype for result in results] == [torch.bfloat16] + [torch.float32] * 4
    assert torch.equal(results[0], attend(*(t.bfloat16() for t in inputs[:3]), inputs[3], enable_gqa=True))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.large)])
def test_compiled_as_one_graph(backend):
    def function(query, key, value, mask):
        options = {"is_causal": True, "enable_gqa": True, "causal_offset": "end", "key_lengths": torch.tensor([9, 17])}
        output, lse, weights = attend(2 * query, key, value, mask, **options, return_lse=True, return_weights=[-1])
        return output + lse.clamp(min=0)[..., None] + weights[..., :1]

    compiled = torch.compile(function, fullgraph=True, backend=backend)
    for tokens in [20, 33, 50]:
        inputs = projections(tokens)
        torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(function, inputs))

    dropping, results = (
        torch.compile(partial(attend, dropout_p=0.5, enable_gqa=True), fullgraph=True, backend=backend),
        [],
    )
    for seed in [0, 0, 1]:
        torch.manual_seed(seed)
        results.append(dropping(*inputs))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


def test_the_operator_is_registered_soundly():
    inputs = tuple(tensor.requires_grad_() for tensor in projections())
    options = 0.1, True, None, True, 0, 5, 2.0, 0, None, [5, 15], None
    assert torch.library.opcheck(_operators.forward, _operators.flatten(inputs, options, torch.tensor(1)))


@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_pytorchs_described_masks(bias):
    inputs = torch.randn(1, 2, 5, 16), torch.randn(1, 2, 20, 16), torch.randn(1, 2, 20, 16), bias(5, 20)
    torch.testing.assert_close(attend(*inputs), torch.nn.functional.scaled_dot_product_attention(*inputs))


def test_tensors_that_hold_no_numbers():
    x = torch.randn(3, 4, 8, requires_grad=True)
    assert attend(*[x.to("meta")] * 3).shape == x.shape
    attend(x, x, x).sgn().sum().backward()
    assert not x.grad.any()


def test_what_cannot_be_differentiated_or_read_is_refused():
    x = torch.randn(4, 8, requires_grad=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(attend(x, x, x).sum(), x, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        attend(forward_ad.make_dual(x.detach(), torch.ones(4, 8)), x.detach(), x.detach())
    with pytest.raises(ValueError, match="key is on meta"):
        attend(x, x.to("meta"), x)
    with pytest.raises(ValueError, match="value must be an ordinary dense tensor"):
        attend(x, x, x.to_sparse())
    with pytest.raises(TypeError, match="key must be a torch.Tensor"):
        attend(x, x.detach().numpy(), x)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_transformers_gives_the_same_greedy_text(cache):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    own, ours = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation=a)
        for a in ("sdpa", "monojog")
    )
    for texts in [[ENGLISH], [ENGLISH, BENGALI[:20], "Hi"]]:
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        options = {"max_new_tokens": 12, "do_sample": False, "cache_implementation": cache}
        assert torch.equal(ours.generate(**batch, **options), own.generate(**batch, **options))


@pytest.mark.parametrize(
    "make_config",
    [
        llama_config,
        partial(gpt2_config, scale_attn_by_inverse_layer_idx=True),
        partial(transformers.BertConfig, **SMALL),
        partial(transformers.MistralConfig, **SMALL, num_key_value_heads=2, sliding_window=4),
        partial(transformers.Gemma2Config, **SMALL, num_key_value_heads=2, head_dim=8, attn_logit_softcapping=0.01),
        partial(transformers.T5Config, vocab_size=100, d_model=32, d_kv=8, d_ff=40, num_layers=2, num_heads=4),
        partial(transformers.BloomConfig, vocab_size=100, hidden_size=32, n_layer=2, n_head=4),
        partial(transformers.MPNetConfig, **SMALL),
    ],
    ids=["llama", "gpt2", "bert", "mistral", "gemma2", "t5", "bloom", "mpnet"],
)
@pytest.mark.parametrize("padded", [False, True])
def test_families_match_eager_attention_with_gradients(make_config, padded):
    ids, mask = torch.randint(3, 100, (2, 14)), torch.ones(2, 14, dtype=torch.long)
    mask[1, 9:] = not padded
    results = []
    for name in ["eager", "monojog"]:
        torch.manual_seed(0)
        model = AutoModel.from_config(make_config(), attn_implementation=name).eval()
        extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        states = model(ids, attention_mask=mask, **extra).last_hidden_state[:, :9]
        states.sin().sum().backward()
        results.append([states, *(weight.grad for weight in model.parameters())])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
