"""T5 and BART against transformers in f32, and beam search."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import monojog
from checkpoints import (
    BENGALI,
    END,
    ENGLISH,
    VOCABULARY,
    edit_json,
    edit_tensors,
    mean_kl,
    random_ids,
    reference,
    relative_error,
    run,
    save,
)
from encoders import marking_tokenizer
from families import ENCODER_DECODERS, config_of
from servers import Server

FAMILIES = pytest.mark.parametrize("family", ENCODER_DECODERS)
SOURCE, REPLY = random_ids(300), random_ids(140, 1)
SOURCES = [SOURCE[:length] for length in [1, 9, 64, 65, 200]]


def save_pair(folder, family, **options):
    """Its replies end now and then."""

    def change(model):
        model.lm_head.weight[END] *= 1.5
        for name, weight in model.named_parameters():
            # T5 does not scale its scores.
            if name.endswith(".q.weight"):
                weight /= 4
        for buffer in model.buffers():
            buffer.normal_()

    config = config_of(family, vocab_size=VOCABULARY + 2, **options)
    return save(folder, config, change=change, kind=AutoModelForSeq2SeqLM, tokenizer=marking_tokenizer())


def forward(folder, **options):
    model = reference(folder, AutoModelForSeq2SeqLM)
    said = torch.tensor([[model.config.decoder_start_token_id, *REPLY]])
    with torch.no_grad():
        return model(torch.tensor([SOURCE]), decoder_input_ids=said, **options)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("t5", {}),
        ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
        ("t5", {"feed_forward_proj": "gated-silu", "d_kv": 5, "relative_attention_max_distance": 128}),
        ("bart", {}),
        ("bart", {"scale_embedding": True, "activation_function": "relu", "tie_word_embeddings": False}),
    ],
    ids=str,
)
def test_logits(tmp_path, family, options):
    folder = save_pair(tmp_path / "model", family, **options)
    expected = forward(folder).logits[0].numpy()
    assert relative_error(monojog.Model(folder, step_tokens=50).logits(SOURCE, reply=REPLY), expected) < 1e-4
    quantised = monojog.Model(folder, quant="int8").logits(SOURCE, reply=REPLY)
    assert mean_kl(quantised, expected) < 0.02
    assert mean_kl(monojog.Model(folder, kv_cache="int8").logits(SOURCE, reply=REPLY), expected) < 0.02
    monojog.convert(folder, tmp_path / "small", quant="int8")
    assert np.array_equal(monojog.Model(tmp_path / "small").logits(SOURCE, reply=REPLY), quantised)


@FAMILIES
def test_attention_of_each_part(tmp_path, family):
    model = monojog.Model(save_pair(tmp_path, family))
    found = forward(tmp_path, output_attentions=True)
    for part in ["encoder", "decoder", "cross"]:
        seen = model.inspect(SOURCE, reply=None if part == "encoder" else REPLY, part=part)
        assert np.abs(seen.attention - torch.cat(found[f"{part}_attentions"]).numpy()).max() < 1e-4


@pytest.mark.parametrize("family", [*ENCODER_DECODERS, "mistral"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"no_repeat_ngram_size": 2, "min_length": 12, "forced_bos_token_id": 7},
        {"num_beams": 4, "no_repeat_ngram_size": 3, "min_new_tokens": 5, "length_penalty": 2.0, "early_stopping": True},
        {"num_beams": 3, "length_penalty": 0.5, "repetition_penalty": 1.3},
        {"num_beams": 2, "early_stopping": "never", "no_repeat_ngram_size": 1},
    ],
    ids=str,
)
def test_replies_follow_the_generation_config(tmp_path, family, settings):
    is_pair = family in ENCODER_DECODERS
    # transformers sizes the cache of T5's decoder by its encoder.
    folder = save_pair(tmp_path, family, num_layers=3) if is_pair else save(tmp_path, config_of(family))
    edit_json(folder / "generation_config.json", max_new_tokens=70, **settings)
    theirs = reference(folder, AutoModelForSeq2SeqLM if is_pair else AutoModelForCausalLM)
    expected = [theirs.generate(torch.tensor([ids]))[0, 1 if is_pair else len(ids) :].tolist() for ids in SOURCES]
    assert [reply.tokens for reply in monojog.Model(folder).generate_batch(SOURCES)] == expected


@FAMILIES
@pytest.mark.parametrize("options", [{"temperature": 1, "seed": 1}, {"num_beams": 4}, {}], ids=str)
@pytest.mark.parametrize("mode", [{}, {"quant": "int8", "kv_cache": "int8"}], ids=str)
@pytest.mark.filterwarnings("ignore:.*cache")
def test_the_same_reply_alone_cached_and_short_of_pages(tmp_path, family, options, mode):
    folder, options = save_pair(tmp_path, family), options | {"max_tokens": 100, "ignore_eos": True, "logprobs": 0}
    alone = [monojog.Model(folder, threads=1, **mode).generate(ids, **options) for ids in SOURCES]
    page = 64 * monojog.Model(folder, **mode).info["kv_cache_bytes_per_token"]
    for pages, step_tokens in [(200, 512), (8, 512), (11, 3)]:
        model = monojog.Model(folder, cache_memory=pages * page, step_tokens=step_tokens, **mode)
        found = model.generate_batch(SOURCES * 2, **options)
        assert [(reply.tokens, reply.logprobs) for reply in found] == [
            (each.tokens, each.logprobs) for each in alone
        ] * 2
    assert model.generate(SOURCES[-1], **options).cached_tokens == 200


def test_the_command_the_server_and_the_limit(tmp_path):
    folder = save_pair(tmp_path / "model", "bart", max_position_embeddings=130)
    model = monojog.Model(folder)
    reply = model.generate(ENGLISH, max_tokens=9, num_beams=2)
    assert reply.prompt_tokens == len(ENGLISH) + 2
    ran = json.loads(run("run", "-m", folder, "--json", "--max-tokens", 9, "--num-beams", 2, ENGLISH).stdout)
    assert (ran["tokens"], ran["text"]) == (reply.tokens, reply.text)
    with Server("-m", folder) as server:
        options = {"max_tokens": 9, "extra_body": {"num_beams": 2}}
        assert server.complete(ENGLISH, **options).choices[0].text == reply.text
        chunks = server.chat([{"role": "user", "content": ENGLISH}], stream=True, **options)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply.text

    ids = model.encode(BENGALI)
    with pytest.raises(ValueError, match=f"{len(ids)} tokens.*130"):
        model.generate(BENGALI)
    with pytest.warns(UserWarning, match="cut to 130 tokens"):
        assert model.generate(BENGALI, truncate=True) == model.generate([*ids[:129], END])
    for job, cause in [
        (lambda: model.generate("a", num_beams=2, temperature=1), "beams cannot go with sampling"),
        (lambda: model.eval(ENGLISH), "not for this bart"),
        (lambda: monojog.train([{"text": "a"}], tmp_path / "out", folder, lora=True), "bart"),
    ]:
        with pytest.raises(ValueError, match=cause):
            job()


def test_t5s_absent_keys_and_its_gelu(tmp_path):
    save_pair(tmp_path, "t5", d_kv=64, feed_forward_proj="gated-gelu")
    expected, path = monojog.Model(tmp_path).logits(SOURCE, reply=REPLY), tmp_path / "config.json"
    spelled_out = "gated-" + json.loads(path.read_text())["dense_act_fn"]
    edit_json(path, remove=["d_kv", "layer_norm_epsilon"], feed_forward_proj=spelled_out)
    assert np.array_equal(monojog.Model(tmp_path).logits(SOURCE, reply=REPLY), expected)


def test_a_t5_that_looks_tied_keeps_its_own_output_layer(tmp_path):
    save_pair(tmp_path, "t5", tie_word_embeddings=False)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True, scale_decoder_outputs=False)
    tied = forward(tmp_path).logits[0].numpy()
    edit_tensors(tmp_path, lambda tensors: tensors | {"lm_head.weight": torch.randn_like(tensors["shared.weight"])})
    expected = forward(tmp_path).logits[0].numpy()
    assert relative_error(tied, expected) > 0.1
    assert relative_error(monojog.Model(tmp_path).logits(SOURCE, reply=REPLY), expected) < 1e-4


def test_t5s_feed_forward_may_pass_the_range_of_f16(tmp_path):
    save_pair(tmp_path, "t5", feed_forward_proj="gated-gelu")
    edit_tensors(tmp_path, lambda tensors: {k: (v * 500 if ".wi_" in k else v).half() for k, v in tensors.items()})
    model = monojog.Model(tmp_path)
    assert model.info["weight_format"] == "f16"
    assert relative_error(model.logits(SOURCE, reply=REPLY), forward(tmp_path).logits[0].numpy()) < 0.02


def test_t5s_saved_activation_beats_the_derived_one(tmp_path):
    save_pair(tmp_path, "t5", feed_forward_proj="gated-gelu")
    edit_json(tmp_path / "config.json", dense_act_fn="relu")
    expected = forward(tmp_path).logits[0].numpy()
    assert relative_error(monojog.Model(tmp_path).logits(SOURCE, reply=REPLY), expected) < 1e-4
