"""Attention and hidden states against transformers, their summaries and labels, and the files that hold them."""

import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import monojog
from checkpoints import BENGALI, ENGLISH, gpt2_config, llama_config, random_ids, run, save, save_llama
from test_text import sentencepiece_like

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAT = "বিড়ালটি মাছ খায় কারণ সে ক্ষুধার্ত"
HOSTILE = "a </script><b>&amp; \x1b[31m \u202e \x00 z"


def eager(name, ids):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        found = model(torch.tensor([ids]), output_attentions=True, output_hidden_states=True)
    return torch.cat(found.attentions).numpy(), torch.cat(found.hidden_states[1:-1]).numpy()


@pytest.mark.parametrize("family", ["llama", "gpt2", SMOL, "distilbert/distilgpt2"])
def test_f32_matches_eager_attention(tmp_path, family):
    configs = {"llama": llama_config(max_position_embeddings=400), "gpt2": gpt2_config(n_positions=400)}
    name = save(tmp_path, configs[family]) if family in configs else family
    seen = monojog.Model(name, dtype="f32", step_tokens=150).inspect(f"{ENGLISH} {BENGALI}", hidden_states=True)
    attention, states = eager(name, seen.ids)
    assert seen.attention.dtype == np.float32
    assert np.abs(seen.attention - attention).max() < 1e-4
    assert np.abs(seen.hidden_states[:-1] - states).max() < 1e-4 * np.abs(states).max()


@pytest.mark.parametrize("mode", [{"dtype": "f32"}, {"dtype": "bf16"}, {"quant": "int8"}, {"quant": "int4"}], ids=str)
def test_a_selection_has_the_bits_of_the_whole(tiny, mode):
    ids, rows = random_ids(600), [599, 3, -2, 256]
    whole = monojog.Model(tiny, **mode, threads=1).inspect(ids, hidden_states=True)
    model = monojog.Model(tiny, **mode, threads=3, step_tokens=70)
    for _ in ["cold", "cached"]:
        part = model.inspect(ids, layers=[1], heads=[4, 0], rows=rows, hidden_states=True)
        assert part.rows == [599, 3, 598, 256]
        assert np.array_equal(part.attention, whole.attention[[1]][:, [4, 0]][:, :, rows])
        assert np.array_equal(part.hidden_states, whole.hidden_states[[1]][:, rows])
    assert np.array_equal(model.inspect(ids, attention=False).totals(), whole.totals())


def test_inspecting_changes_no_token_and_can_follow_a_reply(tiny):
    options = {"max_tokens": 40, "temperature": 1, "seed": 2, "ignore_eos": True}
    expected = monojog.Model(tiny).generate(ENGLISH, **options)
    model = monojog.Model(tiny, step_tokens=16)
    stream = model.generate(ENGLISH, stream=True, **options)
    seen = model.inspect(ENGLISH, reply=expected)
    assert "".join(stream) == expected.text
    assert stream.reply == model.generate(ENGLISH, **options) == expected
    assert seen.ids == model.encode(ENGLISH) + expected.tokens
    assert seen.text == model.decode(seen.ids) == "".join(seen.labels())


def test_summaries(tiny):
    model = monojog.Model(tiny)
    weights = model.inspect(CAT).attention.astype("f8")
    seen = model.inspect(CAT, attention=False, top_k=3)
    assert seen.attention is None
    np.testing.assert_array_equal(seen.top_keys[:, :, 2:], np.argsort(-weights, kind="stable")[:, :, 2:, :3])
    np.testing.assert_array_equal(seen.top_weights, -np.sort(-weights)[..., :3])
    assert seen.top_keys[0, 0, 0].tolist() == [0, -1, -1]
    np.testing.assert_allclose(seen.entropy, -(weights * np.log(weights + 1e-300)).sum(-1).mean(-1), rtol=1e-5)
    first_word = weights[..., : len("বিড়ালটি".encode())].sum(-1).mean(-1)
    np.testing.assert_allclose(seen.totals()[..., 0], first_word, rtol=1e-5)
    np.testing.assert_allclose(seen.totals(spans=[(0, len("বিড়ালটি"))])[..., 0], first_word, rtol=1e-5)


def test_words_add_their_keys_and_average_their_queries(tiny):
    seen = monojog.Model(tiny).inspect(CAT)
    ends = np.cumsum([0, *(len(label.encode()) for label in seen.labels())])
    she = seen.labels().index(" সে")
    rows = seen.attention[:, :, ends[she] : ends[she + 1]]
    np.testing.assert_allclose(seen.grouped()[:, :, she, 0], rows[..., : ends[1]].sum(-1).mean(-1), rtol=1e-5)
    aside = rows[..., 1 : ends[1]].sum((-1, -2)) / rows[..., 1:].sum((-1, -2))
    np.testing.assert_allclose(seen.grouped(skip_first=True)[:, :, she, 0], aside, rtol=1e-5)
    np.testing.assert_array_equal(seen.grouped("token"), seen.attention)


@pytest.mark.parametrize("name", ["tiny", SMOL])
def test_labels_are_whole_pieces_of_the_text(tiny, name):
    model = monojog.Model(tiny if name == "tiny" else name)
    seen = model.inspect(CAT, [0], [0])
    assert [label.strip() for label in seen.labels()] == CAT.split()
    assert "ক্ষু" in [label.strip() for label in seen.labels("grapheme")]
    assert len(seen.tokens) == len(seen.ids)
    assert seen.tokens[-1] == "র্ত"
    for text in [
        BENGALI,
        ENGLISH,
        HOSTILE,
        "র\u200d্যাব \u09df য\u09bc",
        "القطة تأكل السمك",
        "👩\u200d👩\u200d👧  x\r\n\n",
        " ",
    ]:
        for seen in [model.inspect(text, [0], [0]), model.inspect(model.encode(text), [0], [0])]:
            assert "".join(seen.labels()) == "".join(seen.labels("grapheme")) == seen.text
            assert not any("\ufffd" in label for label in seen.tokens)
        assert model.inspect(text, [0], [0]).text == text


def test_labels_for_added_tokens_broken_bytes_and_no_tokenizer(folder):
    model = monojog.Model(folder)
    assert model.inspect([{"role": "user", "content": "hi"}]).labels()[:5] == [
        "<|start|>",
        "user",
        "\n",
        "hi",
        "<|end|>",
    ]
    assert model.inspect([*"ব".encode(), 0xE0, 0xA6, *b"x"]).tokens == [*"ববব\ufffd\ufffdx"]
    sentencepiece_like(False).save(str(folder / "tokenizer.json"))
    assert monojog.Model(folder).inspect("a b সারা").labels() == ["<s>", "a", " b", " সারা"]
    (folder / "tokenizer.json").unlink()
    assert monojog.Model(folder).inspect([7, 80]).labels() == [" 7", " 80"]


def test_the_command_saves_what_the_library_gives(tiny, tmp_path):
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbf" + CAT.encode() + b"\r\n")
    arguments = [
        "inspect",
        "-m",
        tiny,
        "--file",
        tmp_path / "text",
        "--layers",
        1,
        "--heads",
        "0,3-4",
        "--rows",
        "-2--1",
    ]
    printed = json.loads(run(*arguments, "--hidden-states", "--json", "--save", tmp_path / "seen.npz").stdout)
    seen = monojog.Model(tiny).inspect(CAT, [1], [0, 3, 4], rows=[-2, -1], hidden_states=True)
    saved = np.load(tmp_path / "seen.npz")
    for name in ["tokens", "ids", "layers", "heads", "rows", "attention", "hidden_states", "top_keys", "entropy"]:
        np.testing.assert_array_equal(saved[name], getattr(seen, name))
        np.testing.assert_array_equal(np.array(printed[name], saved[name].dtype), saved[name])
    assert (saved["text"], saved["format_version"], saved["words"].tolist()) == (CAT, 1, seen.labels())
    monojog.Model(tiny).inspect(CAT, [1], [0, 3, 4], rows=[-2, -1]).save(tmp_path / "seen.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "seen.npy"), seen.attention)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["seen.npy", "seen.npz", "text"]

    reply = monojog.Model(tiny).chat([{"role": "user", "content": "hi"}], max_tokens=4)
    followed = json.loads(run("inspect", "-m", tiny, "hi", "--chat", "--generate", 4, "--summary", "--json").stdout)
    assert (followed["ids"][reply.prompt_tokens :], followed["attention"]) == (reply.tokens, None)


def test_text_stays_text_in_the_terminal_and_the_picture(tiny, tmp_path):
    for flags in [[], ["--heads", 0, "--layers", 0, "--group", "token"], ["--summary"]]:
        printed = run("inspect", "-m", tiny, *flags, stdin=HOSTILE.encode()).stdout
        assert "Entropy" in printed
        assert not set(printed) & set("\x1b\u202e\x00")
    run("inspect", "-m", tiny, "--layers", 0, "--heads", 0, "--svg", tmp_path / "a.svg", stdin=HOSTILE.encode())
    texts = [node.text for node in ElementTree.parse(tmp_path / "a.svg").iter("{http://www.w3.org/2000/svg}text")]
    assert {"<", "script", "&", r"\u{1b}", "1.00"} <= set(texts)


def test_blank_and_long_labels(tiny, tmp_path):
    seen = monojog.Model(tiny).inspect("x\u00a0 " + "ক্ষু" * 60, [0], [0])
    assert r"\u{a0}" in seen.svg()
    assert f">{'ক্ষু' * 5}…<" in seen.svg()
    seen.save(tmp_path / "seen.npz")
    assert np.load(tmp_path / "seen.npz")["words"][-1].endswith("ক্ষু…")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--layers", 2], "no layer 2; the layers are 0 to 1"),
        (["--heads", "1,1"], "head 1 is chosen twice"),
        (["--heads", "3-1"], "0,5-7"),
        (["--layers", "0-99999999999"], "0,5-7"),
        (["--rows", -9], "no row -9"),
        (["--summary", "--save", "a.npy"], "only the attention"),
        (["--hidden-states"], "--save or --json"),
        (["--html", "no/such/folder/a.html"], "there is no folder no/such/folder"),
    ],
)
def test_a_wrong_selection_is_named(tiny, arguments, message):
    result = run("inspect", "-m", tiny, "abc", *arguments)
    assert result.returncode != 0
    assert message in result.stderr


def test_a_selection_too_large_is_refused_with_its_size(tmp_path):
    folder = save_llama(tmp_path / "model", max_position_embeddings=1 << 20)
    for words, flags, message in [
        (200_000, ["--save", tmp_path / "a.npz"], "2 layers × 6 heads × 400000 rows × 400000 keys need 7680."),
        (1500, ["--html", tmp_path / "a"], "13.5 million weights"),
        (200, ["--svg", tmp_path / "a"], "cells"),
    ]:
        refusal = run("inspect", "-m", folder, *flags, stdin=b" a" * words).stderr
        assert message in refusal
        assert "fewer layers, heads or rows" in refusal
    assert not (tmp_path / "a").exists()


def test_the_table_of_many_heads_is_their_mean(tiny):
    text = "a bb c dd"
    table = run("inspect", "-m", tiny, text).stdout.split("The words that get")[0]
    expected = monojog.Model(tiny).inspect(text).grouped().mean((0, 1))
    assert "The mean of 12 heads" in table
    shown = [float(number) for number in re.findall(r"\d\.\d+", table)]
    np.testing.assert_allclose(shown, expected[np.tril_indices(len(expected))], atol=0.0051)
