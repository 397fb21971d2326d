"""Quantising, the 8-bit cache, and saving with `convert`."""

import json
import os
import signal
import subprocess

import pytest
import torch
from safetensors import safe_open

import monojog
from checkpoints import BENGALI, command, gpt2_config, llama_config, mean_kl, random_ids, reference_logits, run, save
from gguf_files import Type, quantised, save_gguf
from servers import wait_until

IDS = random_ids(100)
CHAT = [{"role": "user", "content": BENGALI[:12]}]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("channels", [[0], [15], [31], [27, 29, 30, 62, 63]], ids=str)
def test_the_int8_cache_survives_outlying_key_channels(tmp_path, channels):
    """Channel 0 turns by a radian a token, and 31 hardly at all. Queries have no part in the outliers."""

    def change(model):
        for layer in model.model.layers:
            attention = layer.self_attn
            attention.k_proj.bias[channels] += 500
            for pair in channels:
                for tensor in [attention.q_proj.weight, attention.q_proj.bias]:
                    tensor[pair % 32 :: 32] = 0

    sizes = {"hidden_size": 64, "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = llama_config(**sizes, attention_bias=True, max_position_embeddings=600, rope_theta=1e6)
    ids, errors = random_ids(600), []
    for folder in [save(tmp_path / "plain", config), save(tmp_path / "outlying", config, change=change)]:
        errors.append(mean_kl(monojog.Model(folder, kv_cache="int8").logits(ids), reference_logits(folder, ids)))
    assert errors[0] < 0.002
    assert errors[1] < 2 * errors[0]


def test_only_its_own_option_makes_the_cache_int8(tmp_path):
    folder = save(tmp_path, llama_config(head_dim=64), torch.bfloat16)
    plain, small = (monojog.Model(folder, quant="int4", kv_cache=kind).info for kind in [None, "int8"])
    assert (plain["kv_cache_format"], small["kv_cache_format"]) == ("bf16", "int8")
    assert small["kv_cache_bytes_per_token"] < 0.6 * plain["kv_cache_bytes_per_token"]


@pytest.mark.parametrize("quant", ["int8", "int4"])
@pytest.mark.parametrize("config", [llama_config(tie_word_embeddings=True), gpt2_config()], ids=["llama", "gpt2"])
def test_a_converted_model_gives_the_same_bits_and_has_the_same_bytes_on_every_level(tmp_path, config, quant):
    folder, out = save(tmp_path / "model", config), tmp_path / "deep/নতুন folder"
    monojog.convert(folder, out, quant=quant)
    expected, model = monojog.Model(folder, quant=quant), monojog.Model(out)
    assert model.info | {"model": ""} == expected.info | {"model": ""}
    assert model.logits(IDS).tobytes() == expected.logits(IDS).tobytes()
    started_early = json.loads(run("run", "-m", out, "--json", "--max-tokens", 30, CHAT[0]["content"]).stdout)
    assert started_early["tokens"] == expected.chat(CHAT, max_tokens=30).tokens
    with safe_open(out / "model.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["monojog"])["format_version"] == 1
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1

    for level in ["portable", "avx2"]:
        result = run("convert", "-m", folder, "--quant", quant, "-o", tmp_path / level, env={"MONOJOG_ISA": level})
        assert "MONOJOG_ISA" in result.stderr or contents(tmp_path / level) == contents(out)


def test_a_gguf_converts_as_it_is_stored(tmp_path):
    folder = save(tmp_path / "model", llama_config(hidden_size=96, intermediate_size=160, attention_bias=True))
    file = save_gguf(tmp_path / "model.gguf", folder, tensors=quantised(folder, Type.Q5_0))
    (tmp_path / "out").mkdir()
    before = (tmp_path / "out").stat().st_ino
    monojog.convert(file, tmp_path / "out")
    assert (tmp_path / "out").stat().st_ino == before
    expected, model = monojog.Model(file), monojog.Model(tmp_path / "out")
    assert model.logits(IDS).tobytes() == expected.logits(IDS).tobytes()
    assert model.chat(CHAT, max_tokens=20) == expected.chat(CHAT, max_tokens=20)


def test_a_refused_conversion_leaves_everything_as_it_was(folder, tmp_path):
    before = contents(folder)
    for arguments, cause in [
        (["-o", folder, "--quant", "int8"], "exists already"),
        (["-o", folder / "config.json", "--quant", "int8"], "exists already"),
        (["-o", tmp_path / "deep/out"], "nothing to save"),
        (["-o", tmp_path / "out", "--quant", "int8", "--kv-cache", "int8"], "not saved"),
    ]:
        result = run("convert", "-m", folder, *arguments)
        assert (result.returncode, cause in result.stderr) == (1, True)
    assert (contents(folder), list(tmp_path.iterdir())) == (before, [folder])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (rb"format_version\":1", rb"format_version\":2", "version 2 .* newer"),
        (b"rotated8", b"rotated4", "not as large as its coding"),
        (b"rotated8", b"rotated9", "rotated9"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(tiny, tmp_path, old, new, cause):
    monojog.convert(tiny, tmp_path / "out", quant="int8")
    weights = tmp_path / "out/model.safetensors"
    weights.write_bytes(weights.read_bytes().replace(old, new, 1))
    with pytest.raises((OSError, ValueError), match=cause):
        monojog.Model(tmp_path / "out")


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_conversion_that_is_stopped_leaves_nothing_in_the_way(tmp_path, how, exists):
    config = llama_config(hidden_size=768, intermediate_size=2048, num_hidden_layers=6)
    source, out = save(tmp_path / "model", config), tmp_path / "results/small"
    (out if exists else out.parent).mkdir(parents=True)
    words = command("convert", "-m", source, "--quant", "int4", "--threads", 1, "-o", out)
    with subprocess.Popen(words, env=os.environ | {"MONOJOG_ISA": "portable"}) as process:
        wait_until(lambda: any(out.parent.rglob(".monojog-*")))
        process.send_signal(how)
    assert process.returncode == (130 if how == signal.SIGINT else -how)
    assert any(out.parent.rglob(".monojog-*")) == (how == signal.SIGKILL)
    assert not (out / "config.json").exists()
    subprocess.run(words, check=True)
    assert not any(out.parent.rglob(".monojog-*"))
    assert monojog.Model(out).info["weight_format"] == "int4"
