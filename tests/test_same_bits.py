"""Nothing but a sequence's own earlier tokens may change its logits or its reply."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import monojog
from checkpoints import random_ids, save
from families import config_of

IDS = random_ids(700)
SAMPLING = {"max_tokens": 90, "temperature": 1.0, "seed": 5, "ignore_eos": True}
pytestmark = pytest.mark.parametrize(
    "mode", [{"dtype": "f32"}, {"dtype": "bf16"}, {"quant": "int8"}, {"quant": "int4", "kv_cache": "int8"}], ids=str
)


@pytest.fixture(scope="module", params=["llama", "mistral", "gemma3_text", "qwen3_moe"])
def tiny(request, tiny, tmp_path_factory):
    """With no window, one in every layer, one in some, and experts."""
    return tiny if request.param == "llama" else save(tmp_path_factory.mktemp("tiny"), config_of(request.param))


def bits(logits):
    return logits.tobytes()


def test_threads_and_chunks(tiny, mode):
    expected = bits(monojog.Model(tiny, **mode, threads=1).logits(IDS))
    for threads, step_tokens in [(2, 1), (3, 7), (8, 100), (5, 2000)]:
        assert bits(monojog.Model(tiny, **mode, threads=threads, step_tokens=step_tokens).logits(IDS)) == expected


def test_cache_hits_and_later_tokens(tiny, mode):
    model = monojog.Model(tiny, **mode)
    expected = model.logits(IDS)
    for length in [700, 1, 64, 65, 333]:
        assert bits(model.logits(IDS[:length], last=1)) == bits(expected[length - 1])
    assert bits(model.logits(IDS[:300] + IDS[:400])[:300]) == bits(expected[:300])

    cold = monojog.Model(tiny, **mode).generate(IDS[:333], **SAMPLING)
    warm = model.generate(IDS[:333], **SAMPLING)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 332)
    assert warm == cold


@pytest.mark.filterwarnings("ignore:the cache memory")
def test_batch_mates_even_when_pages_run_out(tiny, mode):
    prompts = [
        IDS[:shared] + random_ids(own, own) for shared, own in [(0, 5), (70, 1), (70, 150), (128, 3), (200, 9)] * 2
    ]
    alone = [monojog.Model(tiny, **mode).generate(prompt, **SAMPLING) for prompt in prompts]
    page = 64 * monojog.Model(tiny, **mode).info["kv_cache_bytes_per_token"]
    for pages, step_tokens in [(100, 512), (5, 512), (7, 16), (6, 3)]:
        model = monojog.Model(tiny, **mode, cache_memory=pages * page, step_tokens=step_tokens)
        assert model.generate_batch(prompts, **SAMPLING) == alone


def test_callers_on_other_threads(tiny, mode):
    model = monojog.Model(tiny, **mode, step_tokens=32)
    prompts = [random_ids(20 + 30 * seed, seed) for seed in range(8)]

    def work(prompt):
        return model.generate(prompt, **SAMPLING), bits(model.logits(prompt))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, prompts)) == list(map(work, prompts))


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.3, "seed": 1}, {"repetition_penalty": 1.05}], ids=str)
@pytest.mark.filterwarnings("ignore:the cache memory")
def test_speculation(tiny, mode, sampling):
    """A small random model soon repeats itself, and now and then strays."""
    prompts, options = [IDS[:60], IDS[:9] * 7, IDS[:130]], {"max_tokens": 300, "ignore_eos": True, **sampling}
    expected = monojog.Model(tiny, **mode).generate_batch(prompts, no_speculation=True, **options)
    page = 64 * monojog.Model(tiny, **mode).info["kv_cache_bytes_per_token"]
    for pages in [7, 100]:
        model = monojog.Model(tiny, **mode, cache_memory=pages * page)
        assert model.generate_batch(prompts, **options) == expected
        assert [model.generate(prompt, **options) for prompt in prompts] == expected
        whole = prompts[-1] + expected[-1].tokens
        assert bits(model.logits(whole, last=1)) == bits(model.logits(whole)[-1])


def test_an_early_start_needs_the_files_only_for_a_while(folder, mode):
    early, usual = monojog.Model(folder, **mode, start_early=True), monojog.Model(folder, **mode)
    before, reply = early.logits(IDS[:40]), early.generate(IDS[:40], **SAMPLING, no_speculation=True)
    with open(folder / "model.safetensors", "r+b") as weights:
        weights.write(bytes((folder / "model.safetensors").stat().st_size))
    assert bits(before) == bits(usual.logits(IDS[:40]))
    assert reply.tokens == usual.generate(IDS[:40], **SAMPLING).tokens
    assert bits(early.logits(IDS[::-1])) == bits(usual.logits(IDS[::-1]))
