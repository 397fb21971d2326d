"""GGUF files: their weights against the `gguf` package and transformers, and damaged ones."""

import random
import struct

import gguf
import numpy as np
import pytest
from transformers import AutoModelForCausalLM

import monojog
from checkpoints import (
    BENGALI,
    gpt2_config,
    llama_config,
    mean_kl,
    random_ids,
    reference_logits,
    relative_error,
    run,
    save,
)
from families import DECODERS, config_of
from gguf_files import (
    BLOCK_TYPES,
    Type,
    metadata_of,
    quantised,
    random_blocks,
    save_gguf,
    simulated_logits,
    tensors_of,
    write,
)

IDS = random_ids(100)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows fit every block type."""
    config = llama_config(hidden_size=256, intermediate_size=768, num_attention_heads=4, num_hidden_layers=1)
    return save(tmp_path_factory.mktemp("wide"), config)


@pytest.mark.parametrize(
    ("config", "metadata"),
    [
        (llama_config(), {}),
        (llama_config(tie_word_embeddings=True, head_dim=16, attention_bias=True, mlp_bias=True), {}),
        (
            llama_config(rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}),
            {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0},
        ),
        (
            llama_config(rope_parameters={"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}),
            {
                "llama.rope.scaling.type": "yarn",
                "llama.rope.scaling.factor": 8.0,
                "llama.rope.scaling.original_context_length": 16,
            },
        ),
        (gpt2_config(), {}),
    ],
    ids=["llama", "tied with biases", "linear", "yarn", "gpt2"],
)
def test_f32_gives_the_logits_of_transformers(tmp_path, config, metadata):
    folder = save(tmp_path / "model", config)
    model = monojog.Model(save_gguf(tmp_path / "model.gguf", folder, metadata))
    assert relative_error(model.logits(IDS), reference_logits(folder, IDS)) < 1e-4
    chat = [{"role": "user", "content": BENGALI[:20]}]
    assert model.chat(chat, max_tokens=20) == monojog.Model(folder).chat(chat, max_tokens=20)


@pytest.mark.parametrize("family", DECODERS)
def test_each_family_as_stored_and_quantised(tmp_path, family):
    # The files have no key for these, so llama.cpp assumes the published models' values.
    options = {"use_sliding_window": False} if "qwen" in family else {}
    options |= {"sliding_window_pattern": 6, "num_hidden_layers": 7} if family == "gemma3_text" else {}
    folder, ids = save(tmp_path / "model", config_of(family, **options)), random_ids(200)
    model = monojog.Model(save_gguf(tmp_path / "model.gguf", folder))
    assert model.info["architecture"] == family
    for length in [90, 200]:
        assert relative_error(model.logits(ids[:length]), reference_logits(folder, ids[:length])) < 1e-4
    blocks = quantised(folder, Type.Q8_0)
    unpacked = {name: gguf.dequantize(*tensor) for name, tensor in blocks.items()}
    exact = monojog.Model(save_gguf(tmp_path / "unpacked.gguf", folder, tensors=unpacked)).logits(ids)
    stored = save_gguf(tmp_path / "stored.gguf", folder, tensors=blocks)
    assert monojog.Model(stored, dtype="f32").logits(ids).tobytes() == exact.tobytes()
    assert mean_kl(monojog.Model(stored).logits(ids), exact) < 2 * mean_kl(
        simulated_logits(folder, ids, Type.Q8_0), exact
    )


def test_llama3_scaling_arrives_as_a_tensor(tmp_path):
    folder = save(tmp_path / "model", llama_config(rope_parameters={"rope_type": "llama3", **LLAMA3}))
    scaled = AutoModelForCausalLM.from_pretrained(folder).model.rotary_emb.inv_freq.numpy()
    factors = (10_000 ** -(np.arange(4) / 4) / scaled).astype(np.float32)
    model = monojog.Model(save_gguf(tmp_path / "model.gguf", folder, tensors={"rope_freqs.weight": factors}))
    assert relative_error(model.logits(IDS), reference_logits(folder, IDS)) < 1e-4


@pytest.mark.parametrize("kind", [*BLOCK_TYPES, Type.F16, Type.BF16], ids=lambda kind: kind.name)
def test_each_type_has_the_values_that_the_gguf_package_gives(wide, tmp_path, kind):
    shapes = {name: array.shape for name, array in tensors_of(wide).items() if array.ndim == 2}
    blocks = (
        {name: (random_blocks(kind, shape, seed), kind) for seed, (name, shape) in enumerate(shapes.items())}
        if kind in BLOCK_TYPES
        else quantised(wide, kind)
    )
    unpacked = {name: gguf.dequantize(*tensor) for name, tensor in blocks.items()}
    stored = save_gguf(tmp_path / "stored.gguf", wide, tensors=blocks)
    exact = monojog.Model(save_gguf(tmp_path / "unpacked.gguf", wide, tensors=unpacked)).logits(IDS)
    assert monojog.Model(stored, dtype="f32").logits(IDS).tobytes() == exact.tobytes()

    model = monojog.Model(stored)
    assert model.info["weight_format"].upper() == kind.name
    assert model.info["weight_bytes"] < 1.1 * stored.stat().st_size
    assert mean_kl(model.logits(IDS), exact) < 0.01
    assert model.logits(IDS).tobytes() == monojog.Model(stored, threads=3, step_tokens=3).logits(IDS).tobytes()


@pytest.mark.parametrize("config", [llama_config(hidden_size=96, intermediate_size=160), gpt2_config(n_embd=96)])
def test_an_odd_number_of_blocks_and_mixed_types(tmp_path, config):
    folder = save(tmp_path / "model", config)
    kinds = [quantised(folder, kind) for kind in [Type.Q8_0, Type.F16, Type.Q5_1]]
    blocks = {name: kinds[index % 3][name] for index, name in enumerate(kinds[0])}
    unpacked = {name: gguf.dequantize(*tensor) for name, tensor in blocks.items()}
    exact = monojog.Model(save_gguf(tmp_path / "unpacked.gguf", folder, tensors=unpacked)).logits(IDS)
    stored = save_gguf(tmp_path / "stored.gguf", folder, tensors=blocks)
    assert monojog.Model(stored, dtype="f32").logits(IDS).tobytes() == exact.tobytes()
    for options in [{}, {"dtype": "bf16"}, {"quant": "int8"}]:
        assert mean_kl(monojog.Model(stored, **options).logits(IDS), exact) < 0.02


def test_parts_folders_other_names_and_version_2(tiny, tmp_path):
    expected = monojog.Model(tiny).logits(IDS).tobytes()
    (tmp_path / "parts").mkdir()
    save_gguf(tmp_path / "parts/মডেল one.gguf", tiny, split_max_tensors=8)
    parts = sorted((tmp_path / "parts").iterdir())
    assert len(parts) == 3
    whole = save_gguf(tmp_path / "whole.GGUF", tiny, {"general.License": b"\xff", "tokenizer.chat_template.RAG": "x"})
    (tmp_path / "parts/config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "blob").write_bytes(b"GGUF\x02" + whole.read_bytes()[5:])
    for name in [parts[0], parts[2], tmp_path / "parts", whole, tmp_path / "blob", f"{tmp_path}:whole"]:
        assert monojog.Model(name).logits(IDS).tobytes() == expected

    parts[1].rename(tmp_path / "second.gguf")
    parts[0].rename(tmp_path / "first.gguf")
    for name, cause in [
        (parts[2], "00001-of-00003"),
        (tmp_path / "first.gguf", "one of 3 parts"),
        (tmp_path, "whole.GGUF"),
    ]:
        with pytest.raises(OSError, match=cause):
            monojog.Model(name)


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "command-r", "command-r.block_count": 1}, {}, "architecture .command-r"),
        ({"llama.attention.causal": False}, {}, "causal"),
        ({"llama.block_count": None}, {}, "llama.block_count is missing"),
        ({"llama.block_count": 2_000_000_000}, {}, "llama.block_count is 2000000000"),
        ({"llama.block_count": 2}, {}, "blk.1."),
        ({"llama.expert_count": 8}, {}, "ffn_gate_inp"),
        ({"llama.rope.dimension_count": 32}, {}, "rotary positions turn only part"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "rope_factors_long"),
        ({"llama.attention.scale": 0.5}, {}, "attention.scale is not supported"),
        ({"llama.attention.sliding_window_pattern": "often"}, {}, "sliding_window_pattern"),
        ({"llama.rope.scaling.attn_factor": 1.2}, {}, "attn_factor"),
        ({}, {"rope_freqs.weight": np.ones(3, np.float32)}, "32 numbers"),
        ({}, {"blk.0.ffn_up.weight": (np.zeros((768, 66), np.uint8), Type.IQ2_XXS)}, "blk.0.ffn_up.weight.*IQ2_XXS"),
        ({}, {"output_norm.weight": (np.zeros(8 * 34, np.uint8), Type.Q8_0)}, "output_norm"),
    ],
)
def test_what_cannot_run_is_named(wide, tmp_path, metadata, tensors, cause):
    with pytest.raises((ValueError, OSError), match=cause):
        monojog.Model(save_gguf(tmp_path / "model.gguf", wide, metadata, tensors))


def test_cut_off_files_and_absurd_sizes_are_refused_at_once(tiny, tmp_path):
    whole, huge = save_gguf(tmp_path / "model.gguf", tiny).read_bytes(), struct.pack("<Q", 1 << 40)
    tokens, table = whole.index(b"ggml.tokens") + len("ggml.tokens") + 8, whole.index(b"token_embd.weight") + 21
    cut = [whole[:length] for length in [0, 3, 20, 100, 3000, len(whole) // 2, len(whole) - 40]]
    absurd = [whole[:at] + huge + whole[at + 8 :] for at in [8, 16, 24, tokens, tokens + 8, table, table + 20]]
    for index, damaged in enumerate(cut + absurd):
        (path := tmp_path / f"{index}.gguf").write_bytes(damaged)
        with pytest.raises(OSError, match="cut off" if 0 < index < len(cut) else "damaged"):
            monojog.Model(path)
    path.write_bytes(whole[: table + 16] + b"\x85" + whole[table + 17 :])
    with pytest.raises(ValueError, match=r"token_embd\.weight is stored as GGUF type 133"):
        monojog.Model(path)
    result = run("run", "-m", tmp_path / "missing.gguf", "a")
    assert (result.returncode, "missing.gguf does not exist" in result.stderr) == (1, True)


@pytest.mark.parametrize("count", [400, pytest.param(20_000, marks=pytest.mark.large)])
@pytest.mark.filterwarnings("ignore")
def test_mutated_headers_give_an_error_or_a_model(tmp_path, count):
    folder = save(tmp_path / "model", llama_config(hidden_size=96, intermediate_size=64, num_hidden_layers=1))
    metadata, tensors = metadata_of(folder), tensors_of(folder) | quantised(folder, Type.Q4_0)
    pieces = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": [0.0] * 258, "tokenizer.ggml.bos_token_id": 256}
    files = [write(tmp_path / "model.gguf", metadata | more, tensors).read_bytes() for more in [{}, pieces]]
    chance, loaded = random.Random(0), 0
    for _ in range(count):
        damaged = bytearray(chance.choice(files))
        # Most of a header is its vocabulary, so most changes go to the keys before it and to the tensors after it.
        end = damaged.rindex(b".weight") + 40
        for _ in range(chance.randint(1, 3)):
            at = chance.choice([chance.randrange(end), chance.randrange(600), end - chance.randrange(1200)])
            damaged[at] = chance.choice([0, 1, 2, 8, 32, 255, damaged[at] ^ 1 << chance.randrange(8)])
        (path := tmp_path / "damaged.gguf").write_bytes(damaged)
        try:
            model = monojog.Model(path, threads=1)
            model.chat([{"role": "user", "content": "ক a"}], max_tokens=2)
            loaded += 1
        except (OSError, ValueError, MemoryError):
            pass
    assert 0 < loaded < count
