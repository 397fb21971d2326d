"""Sampling, stopping and streaming."""

import itertools
import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import monojog
from checkpoints import END, VOCABULARY, edit_json, random_ids, run, save_llama, save_reciter

PROMPT = random_ids(12)


def recite(folder, tokens, **options):
    return monojog.Model(save_reciter(folder, dict(itertools.pairwise(tokens)), **options))


def test_the_repetition_penalty_follows_transformers(tiny):
    reference = AutoModelForCausalLM.from_pretrained(tiny)
    expected = reference.generate(torch.tensor([PROMPT]), max_new_tokens=60, repetition_penalty=1.7)[0, len(PROMPT) :]
    model = monojog.Model(tiny)
    assert model.generate(PROMPT, max_tokens=60, repetition_penalty=1.7).tokens == expected.tolist()
    assert model.generate(PROMPT, max_tokens=60).tokens != expected.tolist()
    # The penalty comes before the filters.
    assert model.generate(PROMPT, max_tokens=60, repetition_penalty=1.7, top_k=1).tokens == expected.tolist()


@pytest.mark.parametrize("key", ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids"])
def test_tokens_that_the_model_forbids(folder, key):
    free = monojog.Model(folder).generate(PROMPT, max_tokens=20).tokens
    banned = [free[2:4], [END]] if key == "bad_words_ids" else [free[0], free[5]]
    edit_json(folder / "generation_config.json", **{key: banned})
    expected = AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([PROMPT]), max_new_tokens=20)
    assert monojog.Model(folder).generate(PROMPT, max_tokens=20).tokens == expected[0, len(PROMPT) :].tolist() != free


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    "settings",
    [
        lambda free: {"sequence_bias": [[[free[0]], -0.3], [free[2:4], -9.0], [[7], 0.2]], "repetition_penalty": 1.3},
        lambda free: {"encoder_repetition_penalty": 3.0},
        lambda free: {
            "encoder_repetition_penalty": 9.0,
            "encoder_no_repeat_ngram_size": 1,
            "suppress_tokens": free[:1],
        },
        lambda free: {"encoder_repetition_penalty": 9.0, "encoder_no_repeat_ngram_size": 2},
        lambda free: {"sequence_bias": [[[free[0]], 50.0], [[free[0]], -10.0]]},
        lambda free: {"exponential_decay_length_penalty": [4, 1.6]},
        lambda free: {"exponential_decay_length_penalty": [4.0, 1.6]},
        lambda free: {"renormalize_logits": True, "sequence_bias": [[free[1:3], 4.0]], "repetition_penalty": 1.5},
    ],
)
def test_tokens_that_the_model_favours(folder, settings, beams):
    free = monojog.Model(folder).generate(PROMPT, max_tokens=20, num_beams=beams).tokens
    edit_json(folder / "generation_config.json", num_beams=beams, **settings(free))
    expected = AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([PROMPT]), max_new_tokens=20)
    assert monojog.Model(folder).generate(PROMPT, max_tokens=20).tokens == expected[0, len(PROMPT) :].tolist() != free


@pytest.mark.parametrize(
    "settings",
    [
        {"typical_p": 0.3},
        {"epsilon_cutoff": 0.02},
        {"epsilon_cutoff": 0.9},
        {"eta_cutoff": 0.6},
        {"top_h": 0.3},
        {"top_h": 0.7, "top_k": 30, "top_p": 0.9, "typical_p": 0.8, "eta_cutoff": 0.2},
    ],
)
def test_the_models_own_filters_follow_transformers(folder, settings):
    spread = float(monojog.Model(folder).logits(PROMPT)[-1].std())
    edit_json(folder / "generation_config.json", do_sample=True, temperature=spread, **{"top_k": 0} | settings)
    theirs = AutoModelForCausalLM.from_pretrained(folder).generate(
        torch.tensor([PROMPT]), max_new_tokens=1, output_scores=True, return_dict_in_generate=True
    )
    expected, model, draws = theirs.scores[0][0].softmax(0).numpy(), monojog.Model(folder), 4000
    drawn = [model.generate(PROMPT, max_tokens=1, seed=seed).tokens[0] for seed in range(draws)]
    shares = np.bincount(drawn, minlength=len(expected)) / draws
    assert 0 < np.count_nonzero(expected) < len(expected) / 2
    assert np.array_equal(shares > 0, expected > 0)
    assert np.abs(shares - expected).max() < 0.03


@pytest.mark.parametrize(
    "key, value", [("top_h", 0), ("top_h", 5), ("typical_p", 0), ("encoder_repetition_penalty", -1)]
)
def test_a_setting_out_of_range_is_named(folder, key, value):
    edit_json(folder / "generation_config.json", **{key: value})
    with pytest.raises(ValueError, match=f"{key}.* must be"):
        monojog.Model(folder)


def test_renormalising_drops_a_beam_that_is_left_no_token(folder):
    allowed = [5, 6, 7]
    never = [token for token in range(VOCABULARY) if token not in allowed]
    settings = {"suppress_tokens": never, "no_repeat_ngram_size": 2, "renormalize_logits": True}
    edit_json(folder / "generation_config.json", **settings)
    tokens = monojog.Model(folder).generate([5], max_tokens=7, num_beams=8).tokens
    assert set(tokens) == set(allowed)
    assert len(set(itertools.pairwise([5, *tokens]))) == 7


def test_the_models_own_stop_strings_give_way_to_the_requests(tmp_path):
    recite(tmp_path, [*b"abcdef"])
    edit_json(tmp_path / "generation_config.json", stop_strings=["cd"])
    model = monojog.Model(tmp_path)
    assert [model.generate("a", max_tokens=5, stop=stop).text for stop in [None, "e", []]] == ["b", "bcd", "bcdef"]


def test_a_benchmark_runs_past_the_models_own_stop_strings(tmp_path):
    save_reciter(tmp_path, dict.fromkeys(range(END + 1), ord("a")))
    edit_json(tmp_path / "generation_config.json", stop_strings=["a"])
    rates = json.loads(run("bench", "-m", tmp_path, "--prompt", 4, "--generate", 4, "--json").stdout)
    assert rates["decode_tokens_per_s"] > 0


def test_a_stop_string_may_spell_a_special_token(tmp_path):
    model = recite(tmp_path, [*b"ab", END, *b"cd"])
    reply = model.generate("a", max_tokens=4, ignore_eos=True, stop=model.decode([END]))
    assert (reply.text, reply.tokens, reply.finish_reason) == ("b", [ord("b"), END], "stop")


def test_a_stop_string_ends_a_beam():
    name, prompt = "distilbert/distilgpt2", "The capital of France is"
    tokenizer, model = AutoTokenizer.from_pretrained(name), monojog.Model(name, dtype="f32")
    theirs, ids = AutoModelForCausalLM.from_pretrained(name), tokenizer(prompt, return_tensors="pt")
    for stop in [".", " the", " of"]:
        expected = theirs.generate(**ids, num_beams=4, max_new_tokens=24, stop_strings=stop, tokenizer=tokenizer)
        assert model.generate(prompt, num_beams=4, max_tokens=24, stop=stop).tokens == expected[0, 5:].tolist()


def test_thinking_is_refused_without_a_template(tiny):
    with pytest.raises(ValueError, match="thinking"):
        monojog.Model(tiny).generate("a", thinking=False)
    with pytest.raises(ValueError, match="thinking"):
        monojog.Model(tiny).encode("a", thinking=False)


def test_seeds_and_the_models_own_defaults(folder):
    def tokens(**options):
        return monojog.Model(folder).generate(PROMPT, max_tokens=30, ignore_eos=True, **options).tokens

    greedy, sampled = tokens(), tokens(temperature=2, top_k=20, seed=1)
    assert greedy != sampled != tokens(temperature=2, top_k=20, seed=2)
    assert tokens(temperature=2) != tokens(temperature=2)
    assert tokens(top_p=0.99, seed=1) != greedy
    edit_json(folder / "generation_config.json", temperature=2, top_k=20)
    assert tokens(seed=1) == greedy
    edit_json(folder / "generation_config.json", do_sample=True)
    assert (tokens(seed=1), tokens(temperature=0)) == (sampled, greedy)
    edit_json(folder / "generation_config.json", max_new_tokens=3)
    assert len(monojog.Model(folder).generate(PROMPT, ignore_eos=True).tokens) == 3
    edit_json(folder / "generation_config.json", penalty_alpha=0.5)
    with pytest.warns(UserWarning, match="penalty_alpha"):
        tokens()


def test_any_end_token_stops_the_reply(tmp_path):
    assert recite(tmp_path, [*b"abc", END]).generate("a").tokens == [*b"bc", END]
    edit_json(tmp_path / "generation_config.json", eos_token_id=[END, ord("c")])
    model = monojog.Model(tmp_path)
    reply = model.generate("a")
    assert (reply.text, reply.tokens, reply.finish_reason) == ("b", [*b"bc"], "stop")
    assert model.generate("a", max_tokens=3, ignore_eos=True).finish_reason == "length"


def test_bengali_streams_in_whole_characters(tmp_path):
    model = recite(tmp_path, [*b"a", *"ব".encode(), 0xE0])
    for max_tokens in range(1, 10):
        stream = model.generate("a", max_tokens=max_tokens, stream=True)
        assert list(stream) == ["ব"] * (max_tokens // 3)
        assert stream.reply == model.generate("a", max_tokens=max_tokens)
    assert model.generate([*"aব".encode()][:-1], max_tokens=4).text == "বব"


def test_only_bad_bytes_are_replaced(tiny):
    assert monojog.Model(tiny).decode([*"ব".encode(), 0xE0, 0xA6, *b" x"]) == "ব\ufffd x"


@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [("।\n", "b", 5), ("।x", "b।\nc", 7), ("cd", "b।\nc", 7), (["\n", "b।\n"], "", 5), ("a", "b।\nc", 7)],
)
def test_stop_strings(tmp_path, stop, text, count):
    stream = recite(tmp_path, [*"ab।\nc".encode(), END]).generate("a", stop=stop, stream=True)
    assert "".join(stream) == stream.reply.text == text
    assert (len(stream.reply.tokens), stream.reply.finish_reason) == (count, "stop")


def test_a_reply_can_end_inside_a_draft(tmp_path):
    model = recite(tmp_path, [*b"abcdefgha"], max_position_embeddings=40)
    for options, text in [({"stop": "ef"}, "abcd"), ({"max_tokens": 4}, "abcd"), ({}, "abcdefgh" * 2)]:
        assert model.generate("abcdefgh" * 3, **options).text == text


def test_rows_that_the_tokenizer_lacks_are_never_chosen(tmp_path):
    model = recite(tmp_path, [*b"a", 265], vocab_size=270)
    assert model.logits("a").argmax() == 265
    assert max(model.generate("a", max_tokens=50, temperature=5, seed=0, ignore_eos=True).tokens) <= END


def test_the_context_is_never_cut(tmp_path):
    model = monojog.Model(save_llama(tmp_path, max_position_embeddings=32))
    reply = model.generate(random_ids(31), max_tokens=9, ignore_eos=True)
    assert (len(reply.tokens), reply.finish_reason) == (1, "length")
    assert len(model.logits(random_ids(32))) == 32
    for length in [32, 33]:
        with pytest.raises(ValueError, match=f"{length} tokens.*holds 32"):
            model.generate(random_ids(length))
    with pytest.raises(ValueError, match="2000000 bytes"):
        model.generate("a" * 2_000_000)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([999], {}, "token id 999"),
        ([-1], {}, "token ids"),
        ([[1]], {}, "token ids"),
        (b"a", {}, "bytes"),
        ([{"role": "user"}], {}, "content"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p"),
        ("a", {"top_k": -1}, "top_k"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"stop": ""}, "stop"),
        ("a", {"max_new_tokens": 5}, "max_new_tokens"),
    ],
)
def test_a_wrong_request_is_named(tiny, prompt, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        monojog.Model(tiny).generate(prompt, **options)


@pytest.mark.parametrize(("listed", "reply"), [([*b"cx"], b"bc"), ([*b"xc"], b"bc"), (None, b"bcd")], ids=str)
def test_each_listed_end_token_counts_and_so_does_the_configs(tmp_path, listed, reply):
    recite(tmp_path, [*b"abcdef"], eos_token_id=ord("d"))
    edit_json(tmp_path / "generation_config.json", eos_token_id=listed)
    assert monojog.Model(tmp_path).generate("a", max_tokens=9).tokens == [*reply]
