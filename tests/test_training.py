"""The arithmetic of training against PyTorch, and its results in transformers."""

import json
import math
import os
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import monojog
from checkpoints import BENGALI, ENGLISH, gpt2_config, llama_config, reference_logits, relative_error, run, save
from runs import EXACT, SMALL, as_example, column, first_gradients, flags, mean_loss, sentences, write_rows

FAMILIES = pytest.mark.parametrize(
    "config",
    [llama_config(attention_bias=True), llama_config(tie_word_embeddings=True), gpt2_config()],
    ids=["llama", "tied llama", "gpt2"],
)


@pytest.fixture
def corpus(tmp_path):
    return write_rows(tmp_path / "corpus.jsonl", [{"text": text} for text in sentences(300)])


def as_in_transformers(arrays):
    """GPT-2's checkpoints transpose the blocks' matrices, and join query, key and value."""
    named = {name: array.T if ".h." in name else array for name, array in arrays.items()}
    for name in [name for name in named if ".attn.query." in name]:
        parts = [named.pop(name.replace("query", part)) for part in ["query", "key", "value"]]
        named[name.replace("query", "c_attn")] = np.concatenate(parts, axis=-1)
    return named


def torch_gradients(folder, texts, autocast):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32 if autocast else torch.float64)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        mean_loss(model, [as_example(text) for text in texts]).backward()
    return {name: weight.grad.double().numpy() for name, weight in model.named_parameters()}


@FAMILIES
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_gradients_match_pytorch(tmp_path, config, dtype):
    base, texts = save(tmp_path / "base", config), sentences(9)
    options = EXACT | {"dtype": dtype, "steps": 2, "save_every": 1, "clip": 0}
    monojog.train([{"text": text} for text in texts], tmp_path / "out", base, **options)
    ours, exact = as_in_transformers(first_gradients(tmp_path / "out")), torch_gradients(base, texts, False)
    assert ours.keys() == exact.keys()
    if dtype == "f32":
        for name, gradient in exact.items():
            assert relative_error(ours[name], gradient) < 2e-5, name
    else:
        theirs = torch_gradients(base, texts, True)
        for name, gradient in exact.items():
            assert np.linalg.norm(ours[name] - gradient) < 2 * np.linalg.norm(theirs[name] - gradient), name


@FAMILIES
def test_fifty_steps_follow_pytorch(tmp_path, config):
    # Each text has 24 bytes, so each pass takes the next three.
    base, texts = save(tmp_path / "base", config), [ENGLISH[start : start + 24] for start in range(0, 84, 4)]
    options = EXACT | {"batch": 3, "steps": 50, "lr": 2e-3, "warmup": 5, "weight_decay": 0.1}
    monojog.train([{"text": text} for text in texts], tmp_path / "out", base, **options)

    model = AutoModelForCausalLM.from_pretrained(base)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == axes], "weight_decay": decay}
        for axes, decay in [(2, 0.1), (1, 0)]
    ]
    optimiser, losses = torch.optim.AdamW(groups, betas=(0.9, 0.99)), []
    for step in range(50):
        for group in optimiser.param_groups:
            group["lr"] = 2e-3 * ((step + 1) / 5 if step < 5 else 0.55 + 0.45 * math.cos(math.pi * (step - 5) / 44))
        loss = mean_loss(model, [as_example(text) for text in texts[step % 7 * 3 :][:3]])
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.6 * losses[0]
    np.testing.assert_allclose(column(tmp_path / "out", "train_loss"), losses, rtol=1e-4)
    ids = list(texts[0].encode())
    expected = model(torch.tensor([ids])).logits[0].detach().numpy()
    assert relative_error(reference_logits(tmp_path / "out", ids), expected) < 1e-3


def test_accumulation_weighs_every_target_alike(tmp_path, tiny):
    rows = [{"text": "a"}, {"text": "the river"}]
    for name, split in [("whole", {"batch": 2}), ("split", {"batch": 1, "accumulate": 2})]:
        monojog.train(rows, tmp_path / name, tiny, **EXACT | split, context=9, steps=2, save_every=1, clip=0)
    whole, split = first_gradients(tmp_path / "whole"), first_gradients(tmp_path / "split")
    assert all(relative_error(split[name], whole[name]) < 1e-5 for name in whole)

    # The last step of an epoch has only one of its two passes.
    options = EXACT | {"batch": 1, "accumulate": 2, "context": 9, "lr": 1e-12}
    summary = monojog.train([*rows, {"text": "rose"}], tmp_path / "short", tiny, epochs=1, **options)
    assert (summary["steps"], summary["tokens"]) == (2, 14)
    expected = mean_loss(AutoModelForCausalLM.from_pretrained(tiny), [as_example("rose")]).item()
    assert column(tmp_path / "short", "train_loss")[1] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("position", ["learned", "sinusoidal", "rope"])
@pytest.mark.parametrize("arch", ["gpt2", "llama"])
def test_a_new_model_learns_and_opens(tmp_path, corpus, arch, position):
    out, options = tmp_path / "out", SMALL | {"arch": arch, "position": position, "steps": 150, "batch": 8}
    result = run("train", corpus, "-o", out, "--json", *flags(**options))
    summary = json.loads(result.stdout)
    assert summary["steps"] == 150 and summary["tokens_per_s"] > 0
    assert max(summary["train_loss"], summary["val_loss"]) < 0.4 * summary["val_loss_before"]
    assert "Memory: about" in result.stderr
    assert len(ElementTree.parse(out / "loss.svg").findall("{*}polyline")) == 2

    model, text = monojog.Model(out), "the ferry had stopped."
    assert math.log(model.eval(text)["perplexity"]) < 0.5 * summary["val_loss_before"]
    is_usual = (arch, position) in [("gpt2", "learned"), ("llama", "rope")]
    assert ("only Monojog will open" in result.stderr.split("Training a new")[0]) != is_usual
    if is_usual:
        ids = AutoTokenizer.from_pretrained(out).encode(text)
        assert ids == model.encode(text) == list(text.encode())
        assert relative_error(model.logits(ids), reference_logits(out, ids)) < 1e-4
    else:
        with pytest.raises(ValueError, match="monojog_"):
            AutoModelForCausalLM.from_pretrained(out)


@pytest.mark.parametrize("arch", ["gpt2", "llama"])
def test_a_learned_tokenizer_keeps_words_whole(tmp_path, arch):
    words = ["কিন্তু", "র\u200d্যাব", "বন্\u200cধ", "ক্ষমা"]
    rows = [{"text": f"{BENGALI} {' '.join(words)}"}] * 3
    monojog.train(rows, tmp_path, **SMALL | {"tokenizer": "bpe"}, arch=arch, steps=1)
    model, theirs = monojog.Model(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert [len(model.encode(" " + word)) for word in words] == [1] * 4
    for text in [rows[0]["text"], "১২৩৪। unseen\r\n\t  😀 \u09dc \u09a1\u09bc"]:
        assert model.encode(text) == theirs.encode(text)
        assert model.decode(model.encode(text)) == text == theirs.decode(theirs.encode(text))


def test_the_best_held_out_weights_are_kept(tmp_path):
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(list("abcdefgh"), 20)) for _ in range(12)]
    options = SMALL | EXACT | {"val_fraction": 0.25, "steps": 200, "eval_every": 10, "lr": 0.01}
    summary = monojog.train([{"text": text} for text in texts], tmp_path, **options)
    losses = column(tmp_path, "val_loss")
    assert summary["val_loss"] == min(losses) < 0.8 * losses[-1]
    held_out = [([*text.encode(), 256],) * 2 for text in texts[9:]]
    kept = mean_loss(AutoModelForCausalLM.from_pretrained(tmp_path), held_out)
    assert kept.item() == pytest.approx(summary["val_loss"], rel=1e-5)


def test_threads_and_recomputing_change_no_bit_but_dropout_and_the_seed_do(tmp_path, corpus):
    def weights(name, **options):
        monojog.train(corpus, tmp_path / name, **SMALL | {"steps": 4, "batch": 40, "dropout": 0.1} | options)
        return (tmp_path / name / "model.safetensors").read_bytes()

    plain = weights("plain", threads=1)
    assert weights("threads", threads=3) == plain == weights("recomputed", recompute=True)
    assert weights("undropped", dropout=0) != plain != weights("seeded", seed=1)


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_short_memory_recomputes_and_then_refuses(tmp_path):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    (tmp_path / "long.txt").write_text(ENGLISH * 9000)
    options = SMALL | {"layers": 120, "steps": 1, "val_fraction": 0, "threads": 2, "dtype": "f32"}
    arguments = ["train", tmp_path / "long.txt", *flags(**options), "-o"]
    limited = {"preexec_fn": limit, "env": {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}}
    fits = run(*arguments, tmp_path / "fits", "--batch", 256, **limited)
    assert fits.returncode == 0 and "recomputing activations" in fits.stderr
    refused = run(*arguments, tmp_path / "refused", "--batch", 30_000, **limited)
    assert refused.returncode == 1 and "lower --batch" in refused.stderr
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"lora": True}, "-m HuggingFaceTB"),
        ({"model": "any", "layers": 2}, "--layers describes a new model"),
        ({"model": "any", "quant": "int4"}, "--quant needs --lora"),
        ({"model": "any", "rank": 4}, "need --lora"),
        ({"steps": 1, "epochs": 1}, "not both"),
        ({"width": 50, "heads": 4}, "does not divide"),
        ({"width": 12, "heads": 4}, "even"),
        ({"arch": "gpt2", "kv_heads": 1}, "--arch llama"),
        ({"lr": float("nan")}, "--lr must be above 0"),
        ({"dropout": 1}, "--dropout"),
        ({"batch": 0}, "--batch must be from 1"),
        ({"steps": -1}, "--steps"),
        ({"arch": "bert"}, "gpt2 or llama"),
    ],
)
def test_wrong_options_are_named(tmp_path, corpus, options, message):
    with pytest.raises(ValueError, match=message):
        monojog.train(corpus, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_two_processes_take_the_steps_of_one_that_accumulates(tmp_path, corpus):
    options = SMALL | {"steps": 12, "batch": 4, "dropout": 0.1, "dtype": "f32", "save_every": 5}
    alone = monojog.train(corpus, tmp_path / "alone", accumulate=2, **options)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    arguments = ["--local-addr=127.0.0.1", "-m", "--", "monojog", "train", corpus, "-o", tmp_path / "pair", "--json"]
    command = [*launcher, *map(str, arguments + flags(**options))]
    env = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    pair = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120, env=env).stdout)
    assert pair["tokens"] == alone["tokens"]
    assert pair["val_loss"] == pytest.approx(alone["val_loss"], rel=1e-5)
    ours, expected = (load_file(tmp_path / name / "model.safetensors") for name in ["pair", "alone"])
    assert all(relative_error(ours[name], expected[name]) < 1e-3 for name in expected)

    # Without its last lines, the run looks as if it had been killed after step 10.
    whole = (tmp_path / "pair" / "model.safetensors").read_bytes()
    run_file = tmp_path / "pair" / "training.json"
    run_file.write_text(json.dumps(json.loads(run_file.read_text()) | {"summary": None}))
    resumed = subprocess.run([*command, "--resume"], capture_output=True, check=True, timeout=120, env=env)
    assert b"Resuming after step 10" in resumed.stderr
    assert (tmp_path / "pair" / "model.safetensors").read_bytes() == whole


def test_the_example_of_an_own_architecture(tmp_path, built):
    (tmp_path / "corpus.txt").write_text((ENGLISH + "\n") * 100)
    paths = [tmp_path / "corpus.txt", tmp_path / "model"]
    shown = subprocess.run([built["own_architecture"], *paths], stdout=subprocess.PIPE, check=True).stdout
    assert ENGLISH[:60].encode() in shown
    assert "river" in (tmp_path / "model" / "attention.html").read_text()
    assert "own architecture" in run("run", "-m", tmp_path / "model", "a").stderr


def test_a_short_last_step_weighs_as_much_as_a_whole_one(tmp_path, tiny):
    steps = [["a", "the river"], ["rose"]]
    options = EXACT | {"batch": 1, "accumulate": 2, "context": 9, "epochs": 1, "warmup": 2, "lr": 0.02, "clip": 0}
    monojog.train([{"text": text} for texts in steps for text in texts], tmp_path, tiny, weight_decay=0, **options)

    model = AutoModelForCausalLM.from_pretrained(tiny)
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), weight_decay=0)
    for step, texts in enumerate(steps, 1):
        optimiser.param_groups[0]["lr"] = 0.02 * step / 2
        optimiser.zero_grad()
        mean_loss(model, [as_example(text) for text in texts]).backward()
        optimiser.step()
    ours = load_file(tmp_path / "model.safetensors")
    for name, weight in model.named_parameters():
        assert np.abs(ours[name] - weight.detach().numpy()).mean() < 1e-5, name
