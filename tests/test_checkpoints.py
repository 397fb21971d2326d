"""Llama and GPT-2 against transformers in f32, in each way that their configs and weights are stored."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import monojog
from checkpoints import (
    END,
    edit_json,
    edit_tensors,
    gpt2_config,
    llama_config,
    mean_kl,
    random_ids,
    reference_logits,
    relative_error,
    save,
)

IDS = random_ids(100)
ORIGINAL = {"original_max_position_embeddings": 16}
ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 4.0},
    {"rope_type": "proportional", "factor": 2.0},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": 8.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.5, "beta_fast": 2, "beta_slow": 0.1, **ORIGINAL},
    {"rope_type": "yarn", "factor": 8.0, "mscale": 0.7, "mscale_all_dim": 2.0, "truncate": False, **ORIGINAL},
]


def assert_matches(folder):
    assert relative_error(monojog.Model(folder, dtype="f32").logits(IDS), reference_logits(folder, IDS)) < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_key_value_heads": 6},
        {"num_key_value_heads": 1},
        {"head_dim": 20},
        {"attention_bias": True},
        {"mlp_bias": True},
        {"tie_word_embeddings": True},
        {"rms_norm_eps": 0.1},
        {"hidden_act": "gelu"},
        {"hidden_act": "gelu_pytorch_tanh"},
    ],
    ids=str,
)
def test_llama(tmp_path, options):
    assert_matches(save(tmp_path, llama_config(**options)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_inner": 70},
        {"activation_function": "gelu"},
        {"activation_function": "relu"},
        {"layer_norm_epsilon": 0.1},
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
        {"tie_word_embeddings": False},
    ],
    ids=str,
)
def test_gpt2(tmp_path, options):
    assert_matches(save(tmp_path, gpt2_config(**options)))


@pytest.mark.parametrize("rope", ROPES, ids=str)
def test_rope_in_the_new_and_old_styles(tmp_path, rope):
    save(tmp_path, llama_config(head_dim=32, rope_parameters={"rope_theta": 500.0, **rope}))
    assert_matches(tmp_path)
    new = monojog.Model(tmp_path).logits(IDS)
    scaling = {"type" if key == "rope_type" else key: value for key, value in rope.items()}
    edit_json(tmp_path / "config.json", remove=["rope_parameters"], rope_theta=500, rope_scaling=scaling)
    assert (monojog.Model(tmp_path).logits(IDS) == new).all()


@pytest.mark.parametrize("config", [llama_config(num_key_value_heads=6), gpt2_config()], ids=["llama", "gpt2"])
def test_optional_keys_may_be_absent_or_null(tmp_path, config):
    expected = monojog.Model(save(tmp_path, config)).logits(IDS)
    path = tmp_path / "config.json"
    fields = json.loads(path.read_text())
    sizes = {"hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size"}
    for key in fields.keys() - sizes - {"model_type", "n_embd", "n_head", "n_layer", "n_positions"}:
        for changed in [{name: value for name, value in fields.items() if name != key}, fields | {key: None}]:
            path.write_text(json.dumps(changed))
            assert (monojog.Model(tmp_path).logits(IDS) == expected).all(), key


@pytest.mark.parametrize("config", [llama_config(), gpt2_config()], ids=["llama", "gpt2"])
@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "f16"), (torch.bfloat16, "bf16")])
def test_16_bit_shards(tmp_path, config, dtype, name):
    save(tmp_path, config, dtype, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches(tmp_path)
    model, exact = monojog.Model(tmp_path), reference_logits(tmp_path, IDS)
    assert (model.info["weight_format"], model.info["kv_cache_format"]) == (name, name)
    assert mean_kl(model.logits(IDS), exact) <= mean_kl(reference_logits(tmp_path, IDS, dtype), exact)


def test_mixed_formats_are_kept_exactly(folder):
    edit_tensors(folder, lambda tensors: {k: v.bfloat16() if "mlp" in k else v.half() for k, v in tensors.items()})
    assert monojog.Model(folder).info["weight_format"] == "f16, bf16"
    assert_matches(folder)


def test_an_old_gpt2_checkpoint_has_no_prefix_and_stores_its_mask(tmp_path):
    expected = monojog.Model(save(tmp_path, gpt2_config())).logits(IDS)
    mask = {"h.0.attn.bias": torch.ones(1, 1, 128, 128, dtype=torch.bool)}
    edit_tensors(tmp_path, lambda tensors: {k.removeprefix("transformer."): v for k, v in tensors.items()} | mask)
    assert (monojog.Model(tmp_path).logits(IDS) == expected).all()


def test_stored_tensors_settle_whether_the_output_is_tied(folder):
    untied = monojog.Model(folder)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    with pytest.warns(UserWarning, match="differ"):
        assert (monojog.Model(folder).logits(IDS) == untied.logits(IDS)).all()

    edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    assert monojog.Model(folder).info["parameters"] < untied.info["parameters"]
    assert_matches(folder)

    edit_tensors(folder, lambda tensors: {k: v for k, v in tensors.items() if k != "lm_head.weight"})
    assert_matches(folder)
    edit_json(folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(ValueError, match="lack lm_head.weight"):
        monojog.Model(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.extra.weight": torch.ones(3)}, "model.extra.weight.*no part"),
        ({"model.norm.weight": torch.ones(3)}, r"model.norm.weight has the shape \[3\].*\[48\]"),
        ({"model.norm.weight": torch.ones(48, dtype=torch.int8)}, "model.norm.weight is stored as I8"),
        ({"model.norm.weight": torch.full((48,), torch.nan)}, "not finite"),
    ],
)
def test_a_wrong_tensor_is_named(folder, change, message):
    edit_tensors(folder, lambda tensors: tensors | change)
    with pytest.raises(ValueError, match=message):
        monojog.Model(folder).generate([1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, '"mamba" is not supported'),
        ({"rope_scaling": {"type": "spiral"}}, "rope_scaling.rope_type.*spiral"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ({"hidden_act": "mish"}, "hidden_act.*mish"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers.*from 1 to 1024"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 4}, "does not divide"),
        ({"hidden_size": "48"}, "hidden_size"),
        ({"head_dim": 7}, "even"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_a_wrong_config_is_named(folder, change, message):
    edit_json(folder / "config.json", **change)
    with pytest.raises(ValueError, match=message):
        monojog.Model(folder)


@pytest.mark.parametrize(
    "change",
    [{"rope_theta": 50.0}, {"rope_scaling": {}}, {"rope_scaling": {"type": "linear", "factor": 2.0}}],
    ids=str,
)
def test_both_styles_of_rope_in_one_config(tmp_path, change):
    save(tmp_path, llama_config(rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}))
    edit_json(tmp_path / "config.json", **change)
    assert_matches(tmp_path)


def test_a_llama_that_says_nothing_is_untied_and_has_2048_positions(folder):
    edit_json(folder / "config.json", remove=["tie_word_embeddings", "max_position_embeddings"])
    assert monojog.Model(folder).info["context"] == 2048
    edit_tensors(folder, lambda tensors: {k: v for k, v in tensors.items() if k != "lm_head.weight"})
    with pytest.raises(ValueError, match="lack lm_head.weight"):
        monojog.Model(folder)


def test_late_positions_keep_their_angles_in_bf16(tmp_path):
    config = llama_config(num_attention_heads=2, num_hidden_layers=1, max_position_embeddings=8200)
    folder, ids = save(tmp_path, config, torch.bfloat16), random_ids(8200)
    # Eager attention would hold every score.
    with torch.no_grad():
        exact = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([ids])).logits[0, -64:]
    yardstick = mean_kl(reference_logits(folder, ids, torch.bfloat16)[-64:], exact.numpy())
    assert mean_kl(monojog.Model(folder).logits(ids, last=64), exact.numpy()) <= 2 * yardstick


@pytest.mark.parametrize("mode", [{}, {"dtype": "bf16"}, {"kv_cache": "int8"}], ids=str)
@pytest.mark.filterwarnings("ignore:the cache memory")
def test_what_a_page_held_before_is_never_read(tmp_path, mode):
    def change(model):
        model.model.embed_tokens.weight[END] = torch.nan

    folder = save(tmp_path, llama_config(max_position_embeddings=256), change=change)
    clean = monojog.Model(folder, **mode)
    used = monojog.Model(folder, **mode, cache_memory=6 * 64 * clean.info["kv_cache_bytes_per_token"])
    for seed in range(3):
        with pytest.raises(ValueError, match="not finite"):
            used.generate([END, *random_ids(254, seed)])
    for length in [1, 37, 131]:
        ids = random_ids(length, length)
        assert used.logits(ids).tobytes() == clean.logits(ids).tobytes()
