"""Prefixes that outlast a restart."""

import os
import shutil

import pytest

import monojog
from adapters import save_adapter
from checkpoints import edit_json, random_ids, save
from families import config_of
from servers import Server

PROMPT = random_ids(300)
POSIX = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX's permissions and limits")


def ask(model, folder, prompt=PROMPT, **options):
    """The tokens that a fresh model takes from the folder. Its reply must be that of one with no folder."""
    asked = {"max_tokens": 8, "logprobs": 0, "ignore_eos": True}
    reply = monojog.Model(model, cache_dir=folder, **options).generate(prompt, **asked)
    assert reply.logprobs == monojog.Model(model, **options).generate(prompt, **asked).logprobs
    return reply.cached_tokens


def entries(folder):
    return sorted(folder.rglob("*.kv"), key=lambda path: -path.stat().st_mtime_ns)


@POSIX
def test_an_unchanged_client_gets_a_hit_after_a_restart(tmp_path, tiny):
    replies = []
    for _ in range(2):
        with Server("-m", tiny, "--cache-dir", tmp_path / "cache") as server:
            replies.append(server.complete(PROMPT, temperature=1, seed=2, logprobs=1))
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 256]
    assert replies[0].choices == replies[1].choices
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("options", [{}, {"dtype": "bf16"}, {"kv_cache": "int8", "quant": "int8"}])
def test_every_format_gives_the_same_bits_from_disk(tmp_path, tiny, options):
    branch = PROMPT[:150] + random_ids(200, 1)
    assert [ask(tiny, tmp_path, prompt, **options) for prompt in [PROMPT, PROMPT, branch, branch]] == [0, 256, 128, 320]


def test_other_weights_adapters_and_formats_miss(tmp_path, folder):
    cache = tmp_path / "cache"
    assert [ask(folder, cache), ask(folder, cache, quant="int8"), ask(folder, cache)] == [0, 0, 256]
    for seed in range(2):
        shutil.rmtree(tmp_path / "adapter", ignore_errors=True)
        monojog.train([{"text": "the river"}], tmp_path / "adapter", folder, lora=True, steps=2, seed=seed)
        assert [ask(tmp_path / "adapter", cache) for _ in range(2)] == [0, 256]
    weights = bytearray((folder / "model.safetensors").read_bytes())
    weights[-200] ^= 1
    (folder / "model.safetensors").write_bytes(weights)
    assert ask(folder, cache) == 0


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "foreign"])
def test_a_damaged_entry_is_a_miss_and_is_written_again(tmp_path, tiny, damage):
    ask(tiny, tmp_path)
    first, _, third, _ = entries(tmp_path)
    whole = third.read_bytes()
    damaged = {"flipped": whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:], "cut": whole[:-1], "empty": b""}
    third.write_bytes(damaged.get(damage, first.read_bytes()))
    assert [ask(tiny, tmp_path), ask(tiny, tmp_path)] == [128, 256]


def test_all_damaged_entries_are_mended_at_once(tmp_path, tiny):
    ask(tiny, tmp_path)
    for entry in entries(tmp_path):
        entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert [ask(tiny, tmp_path), ask(tiny, tmp_path)] == [0, 256]


@pytest.mark.parametrize("family", ["mistral", "gemma3_text", "phi3"])
def test_windows_and_long_positions_give_the_same_bits_from_disk(tmp_path, family):
    model, prompt = save(tmp_path / "model", config_of(family)), random_ids(900)
    hits = [ask(model, tmp_path / "cache", prompt[:length]) for length in [900, 900, 400, 80]]
    assert hits == [0, 896, 384, 0 if family == "phi3" else 64]


def test_the_cap_holds_and_the_starts_of_recent_prompts_stay(tmp_path, tiny):
    ask(tiny, tmp_path)
    cap = 6 * entries(tmp_path)[0].stat().st_size

    def capped(prompt):
        cached = (
            monojog.Model(tiny, cache_dir=tmp_path, cache_dir_size=cap).generate(prompt, max_tokens=1).cached_tokens
        )
        assert sum(path.stat().st_size for path in entries(tmp_path)) <= cap
        return cached

    assert [capped(prompt) for prompt in [random_ids(300, 1), PROMPT, random_ids(900, 2), random_ids(900, 2)]] == [
        0,
        128,
        0,
        384,
    ]


@POSIX
def test_a_disk_that_takes_nothing_fails_no_request(tmp_path, tiny):
    import resource

    def cramp():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    with Server("-m", tiny, "--cache-dir", tmp_path, preexec_fn=cramp) as server:
        assert server.complete(PROMPT).choices == server.complete(PROMPT).choices
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_another_scale_of_the_same_adapter_misses(tmp_path, tiny):
    adapter = save_adapter(tmp_path / "adapter", tiny)
    for change in [{}, {"lora_alpha": 3}, {"use_rslora": True}]:
        edit_json(adapter / "adapter_config.json", **change)
        assert [ask(adapter, tmp_path / "cache") for _ in range(2)] == [0, 256]
