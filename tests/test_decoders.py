"""Each decoder family against transformers in f32: logits, replies, attention and training."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, Gemma3Config

import monojog
from adapters import in_peft, save_adapter
from checkpoints import edit_json, mean_kl, random_ids, reference, reference_logits, relative_error, run, save
from families import DECODERS, DENSE, LONG_ROPE, MIXTURES, TOKENS, config_of
from gguf_files import Type, simulated_logits
from runs import EXACT, as_example, column, mean_loss, sentences

IDS = random_ids(200)
ROWS = [{"text": text} for text in sentences(6)] + [{"text": " ".join(sentences(2, 3))[:90]}]


def assert_matches(folder, ids=IDS):
    assert relative_error(monojog.Model(folder).logits(ids), reference_logits(folder, ids)) < 1e-4


def greedy(model, ids, count):
    """With no cache, so that nothing is carried from one length to the next."""
    ids = list(ids)
    with torch.no_grad():
        for _ in range(count):
            ids.append(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax().item())
    return ids[-count:]


@pytest.mark.parametrize("family", DECODERS)
def test_logits_replies_and_attention(tmp_path, family):
    model, theirs = monojog.Model(save(tmp_path, config_of(family)), step_tokens=48), reference(tmp_path)
    assert model.info["architecture"] == family
    assert_matches(tmp_path)
    assert_matches(tmp_path, IDS[:90])
    assert model.generate(IDS[:85], max_tokens=50, ignore_eos=True).tokens == greedy(theirs, IDS[:85], 50)
    with torch.no_grad():
        attention = torch.cat(theirs(torch.tensor([IDS]), output_attentions=True).attentions).numpy()
    assert np.abs(model.inspect(IDS).attention - attention).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 1}),
        ("qwen2", {"use_sliding_window": False, "tie_word_embeddings": True}),
        ("qwen2", {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}),
        ("qwen3", {"attention_bias": True, "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e3}}),
        ("smollm3", {"no_rope_layers": [0, 1, 0, 1, 1], "use_sliding_window": True, "sliding_window": 9}),
        ("phi3", {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}, "sliding_window": None}),
        ("phi3", {"rope_parameters": LONG_ROPE | {"attention_factor": 1.4}}),
        ("gemma", {"attention_bias": True, "hidden_act": "gelu"}),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None, "query_pre_attn_scalar": 7}),
        (
            "gemma3_text",
            {"final_logit_softcapping": 3.0, "num_key_value_heads": 1, "head_dim": 256, "query_pre_attn_scalar": 256},
        ),
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True}),
        ("gpt_neox", {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 1.0}}),
        ("mixtral", {"num_experts_per_tok": 5, "sliding_window": 30}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "num_experts_per_tok": 1}),
    ],
    ids=str,
)
def test_options(tmp_path, family, options):
    assert_matches(save(tmp_path, config_of(family, **options)))


@pytest.mark.parametrize(
    ("family", "absent", "old"),
    [
        ("mistral", ["sliding_window"], {}),
        ("qwen2", ["layer_types"], {"rope_theta": 300.0}),
        ("qwen2", ["layer_types"], {"use_sliding_window": False}),
        ("smollm3", ["layer_types", "no_rope_layers"], {"no_rope_layer_interval": 2}),
        ("phi3", [], {"rope_scaling": {"type": "su"} | {k: v for k, v in LONG_ROPE.items() if k != "rope_type"}}),
        ("gemma2", ["layer_types", "attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"], {}),
        (
            "gemma3_text",
            ["layer_types", "_sliding_window_pattern"],
            {
                "sliding_window_pattern": 2,
                "rope_local_base_freq": 50.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
        ("gpt_neox", [], {"rotary_pct": 0.5, "rotary_emb_base": 200}),
        ("mixtral", ["rms_norm_eps", "num_experts_per_tok"], {}),
        ("qwen3_moe", ["norm_topk_prob", "num_local_experts"], {"num_experts": 12}),
        ("qwen2", ["layer_types", "use_sliding_window"], {}),
        ("phi3", [], {"rope_scaling": {"type": "yarn"} | {k: v for k, v in LONG_ROPE.items() if k != "rope_type"}}),
        ("phi3", [], {"rope_scaling": LONG_ROPE | {"original_max_position_embeddings": 300}}),
        ("phi3", ["original_max_position_embeddings"], {"rope_scaling": LONG_ROPE, "max_position_embeddings": 8192}),
    ],
    ids=str,
)
def test_older_configs_and_absent_keys(tmp_path, family, absent, old):
    edit_json(save(tmp_path, config_of(family)) / "config.json", remove=["rope_parameters", *absent], **old)
    assert_matches(tmp_path)


@pytest.mark.parametrize("family", MIXTURES)
def test_experts_stored_as_one_tensor(tmp_path, family):
    assert_matches(save(tmp_path, config_of(family), save_original_format=False))


@pytest.mark.parametrize("as_published", [True, False])
def test_the_text_half_of_gemma3(tmp_path, as_published):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Gemma3Config(
        text_config=config_of("gemma3_text").to_dict(),
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    base = save(tmp_path / "base", config, kind=AutoModelForImageTextToText, save_original_format=as_published)
    assert_matches(base)
    monojog.train(ROWS, tmp_path / "adapter", base, lora=True, lr=0.01, steps=4, **EXACT)
    adapted = in_peft(base, tmp_path / "adapter")(torch.tensor([IDS])).logits[0].detach().numpy()
    assert relative_error(monojog.Model(tmp_path / "adapter").logits(IDS), adapted) < 1e-4
    assert relative_error(reference_logits(base, IDS), adapted) > 0.01
    theirs = save_adapter(tmp_path / "theirs", base, target_modules=["q_proj"])
    adapted = in_peft(base, theirs)(torch.tensor([IDS])).logits[0].detach().numpy()
    assert relative_error(monojog.Model(theirs).logits(IDS), adapted) < 1e-4
    monojog.train(ROWS, tmp_path / "trained", base, steps=1, **EXACT)
    assert_matches(tmp_path / "trained")


@pytest.mark.parametrize("family", DECODERS)
def test_16_bits_quantising_and_converting(tmp_path, family):
    folder = save(tmp_path / "model", config_of(family), torch.bfloat16)
    exact = reference_logits(folder, IDS)
    yardstick = mean_kl(reference_logits(folder, IDS, torch.bfloat16), exact)
    assert mean_kl(monojog.Model(folder).logits(IDS), exact) <= yardstick
    quantised = monojog.Model(folder, quant="int8").logits(IDS)
    yardstick = 2 * mean_kl(simulated_logits(folder, IDS, Type.Q8_0), exact)
    assert mean_kl(quantised, exact) < yardstick
    assert mean_kl(monojog.Model(folder, kv_cache="int8").logits(IDS), exact) < yardstick
    monojog.convert(folder, tmp_path / "small", quant="int8")
    assert monojog.Model(tmp_path / "small").logits(IDS).tobytes() == quantised.tobytes()


@pytest.mark.parametrize("family", DENSE)
@pytest.mark.parametrize("lora", [False, True])
def test_training_follows_pytorch_and_opens_in_it(tmp_path, family, lora):
    base = save(
        tmp_path / "base", config_of(family, **{"original_max_position_embeddings": 400} if family == "phi3" else {})
    )
    start = save_adapter(tmp_path / "adapter", base) if lora else base
    options = {"steps": 4, "warmup": 4, "lr": 0.003, "weight_decay": 0}
    monojog.train(ROWS, tmp_path / "out", start, lora=lora, **EXACT, **options)

    model, losses = in_peft(base, start, is_trainable=True) if lora else reference(base), []
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(trained, betas=(0.9, 0.99), weight_decay=0)
    for step in range(1, 5):
        optimiser.param_groups[0]["lr"] = 0.003 * step / 4
        optimiser.zero_grad()
        loss = mean_loss(model, [as_example(row["text"]) for row in ROWS])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        losses.append(loss.item())
    np.testing.assert_allclose(column(tmp_path / "out", "train_loss"), losses, rtol=1e-4)
    result = in_peft(base, tmp_path / "out") if lora else reference(tmp_path / "out")
    expected, found = (each(torch.tensor([IDS])).logits[0].detach().numpy() for each in [model, result])
    assert relative_error(found, expected) < 2e-3
    assert relative_error(monojog.Model(tmp_path / "out").logits(IDS), found) < 1e-4


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize("lora", [False, True])
def test_experts_cannot_be_trained(tmp_path, family, lora):
    with pytest.raises(ValueError, match=f"{family}.*experts"):
        monojog.train(ROWS, tmp_path / "out", save(tmp_path / "base", config_of(family)), lora=lora)
    assert not (tmp_path / "out").exists()


def test_a_window_layer_holds_only_its_window(tmp_path):
    ids, folder = random_ids(1000), save(tmp_path, config_of("mistral"))
    page = 64 * monojog.Model(folder).info["kv_cache_bytes_per_token"]
    cramped = monojog.Model(folder, cache_memory=8 * page, step_tokens=64)
    assert cramped.logits(ids).tobytes() == monojog.Model(folder).logits(ids).tobytes()
    assert json.loads(run("info", "-m", folder, "--json").stdout)["window"] == 40
    edit_json(folder / "config.json", sliding_window=None)
    with pytest.warns(UserWarning, match="cache"), pytest.raises(ValueError, match="1000"):
        monojog.Model(folder, cache_memory=8 * page).logits(ids)


def test_a_decoder_that_classifies_is_refused_by_name(folder):
    edit_json(folder / "config.json", architectures=["LlamaForSequenceClassification"])
    with pytest.raises(ValueError, match="LlamaForSequenceClassification, but only an encoder"):
        monojog.Model(folder)


@pytest.mark.parametrize(
    ("family", "heads", "layers"),
    [
        ("mistral", 16, 2),
        ("qwen2", 64, 2),
        ("qwen3", 64, 2),
        ("gemma", 32, 2),
        ("gemma2", 8, 2),
        ("gemma3_text", 8, 7),
        ("phi3", 4, 2),
    ],
)
@pytest.mark.filterwarnings("error:.*differ", "ignore:the cache memory")
def test_an_absent_key_means_what_transformers_would_save(tmp_path, family, heads, layers):
    given = TOKENS | {"hidden_size": 128, "intermediate_size": 32, "num_attention_heads": heads}
    given |= {"num_hidden_layers": layers}
    whole = monojog.Model(save(tmp_path, AutoConfig.for_model(family, **given)))
    (tmp_path / "config.json").write_text(json.dumps(given | {"model_type": family}))
    bare = monojog.Model(tmp_path)
    assert bare.logits(IDS).tobytes() == whole.logits(IDS).tobytes()
    assert bare.info["window"] == whole.info["window"]


@pytest.mark.parametrize(
    ("family", "options", "absent", "written"),
    [
        # The config class would save this as gelu_pytorch_tanh.
        ("gemma", {}, [], {"hidden_act": "gelu"}),
        ("qwen2", {"num_key_value_heads": 4}, [], {"num_key_value_heads": None}),
        ("qwen3", {"num_key_value_heads": 4}, [], {"num_key_value_heads": None}),
        ("qwen2", {"num_hidden_layers": 30, "max_window_layers": 28}, ["layer_types", "max_window_layers"], {}),
    ],
    ids=str,
)
def test_another_spelling_of_a_config_changes_no_bit(tmp_path, family, options, absent, written):
    expected = monojog.Model(save(tmp_path, config_of(family, **options))).logits(IDS)
    edit_json(tmp_path / "config.json", remove=absent, **written)
    assert monojog.Model(tmp_path).logits(IDS).tobytes() == expected.tobytes()


def test_mistrals_window_is_there_when_absent_and_off_when_null(tmp_path):
    path = save(tmp_path, config_of("mistral", max_position_embeddings=8192)) / "config.json"
    for change in [{"remove": ["sliding_window"]}, {"sliding_window": None}]:
        edit_json(path, **change)
        assert monojog.Model(tmp_path).info["window"] == AutoConfig.from_pretrained(tmp_path).sliding_window


def test_gemma3s_old_scaling_joins_its_new_parameters(tmp_path):
    scaling = {"rope_type": "linear", "factor": 2.0}
    edit_json(save(tmp_path, config_of("gemma3_text")) / "config.json", rope_scaling=scaling)
    assert_matches(tmp_path)
