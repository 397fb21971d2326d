"""The server through the official client."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from playwright.sync_api import expect

import monojog
from checkpoints import (
    BENGALI,
    END,
    ENGLISH,
    VOCABULARY,
    edit_tensors,
    llama_config,
    random_ids,
    reference_logits,
    save,
    save_reciter,
)
from encoders import marking_tokenizer
from servers import HELLO, Server

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def server(tiny):
    with Server("-m", tiny) as server:
        yield server


def streamed_text(chunks, index=0):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices if choice.index == index)


def test_a_seeded_reply_is_the_librarys_alone_streamed_and_among_63_others(server, tiny):
    options = {"seed": 5, "temperature": 0.9, "top_p": 0.95, "max_tokens": 60, "frequency_penalty": 0.5}
    expected, alone = monojog.Model(tiny).chat(HELLO, **options), server.chat(**options)
    assert (alone.choices[0].message.content, alone.choices[0].finish_reason) == (expected.text, expected.finish_reason)
    assert (alone.usage.prompt_tokens, alone.usage.completion_tokens) == (expected.prompt_tokens, len(expected.tokens))
    assert streamed_text(server.chat(stream=True, **options)) == expected.text

    def ask(index):
        other = {"messages": [{"role": "user", "content": ENGLISH[: index + 1] * 5}], "max_tokens": 200, "seed": index}
        return server.chat(**(options if index == 40 else options | other)).choices[0].message.content

    with ThreadPoolExecutor(64) as pool:
        assert list(pool.map(ask, range(64)))[40] == expected.text


def test_chunks_have_a_role_first_and_usage_only_when_asked(server):
    plain = list(server.chat(stream=True, max_tokens=9))
    assert plain[0].choices[0].delta.role == "assistant" and len({chunk.id for chunk in plain}) == 1
    assert [chunk.choices[0].finish_reason for chunk in plain] == [None] * (len(plain) - 1) + ["length"]
    assert not any(chunk.usage for chunk in plain)
    *rest, last = server.chat(stream=True, max_tokens=9, stream_options={"include_usage": True})
    assert last.choices == [] and last.usage.completion_tokens == 9 and not any(chunk.usage for chunk in rest)
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1
    raw = server.request("/v1/completions", {"prompt": "a", "stream": True})
    assert raw.headers["Content-Type"] == "text/event-stream" and raw.text.endswith("\n\ndata: [DONE]\n\n")


def test_n_gives_different_replies_and_counts_the_prompt_once(server):
    options = {"seed": -3, "temperature": 1, "max_tokens": 12, "logit_bias": {END: -100}}
    three, one = server.chat(n=3, **options), server.chat(**options)
    texts = [choice.message.content for choice in three.choices]
    assert len(set(texts)) == 3 and texts[0] == one.choices[0].message.content
    assert (three.usage.prompt_tokens, three.usage.completion_tokens) == (one.usage.prompt_tokens, 36)
    chunks = list(server.chat(n=3, stream=True, **options))
    assert [streamed_text(chunks, index) for index in range(3)] == texts

    many = server.complete(["a", "bc"], n=2, **options)
    assert [choice.index for choice in many.choices] == [0, 1, 2, 3] and many.usage.prompt_tokens == 3
    assert many.choices[2].text == server.complete(list(b"bc"), **options).choices[0].text


def test_stop_strings_bias_and_penalties(tmp_path):
    folder = save_reciter(tmp_path, {ord("a"): ord("b"), ord("b"): ord("b"), ord("x"): ord("y"), ord("y"): ord("\n")})
    with Server("-m", folder) as server:

        def text(prompt, **options):
            whole = server.complete(prompt, temperature=0, **options).choices[0]
            parts = [chunk.choices[0] for chunk in server.complete(prompt, temperature=0, stream=True, **options)]
            assert ("".join(part.text for part in parts), parts[-1].finish_reason) == (whole.text, whole.finish_reason)
            return whole.text

        assert text("a") == "b" * 16
        assert text("x", stop="y\n") == "" and text("x", stop=["yz"], max_tokens=1) == "y"
        assert text("a", logit_bias={ord("z"): 100}, max_tokens=3) == "zzz"
        # The logit of "b" is about 16.5, and all others are 0.
        assert text("b", frequency_penalty=2, max_tokens=10) == "b" * 9 + "\0"
        assert text("b", frequency_penalty=2, presence_penalty=2, max_tokens=9) == "b" * 8 + "\0"


def test_log_probabilities_are_transformers_and_have_true_bytes(server, tiny):
    prompt = BENGALI * 3
    choice = server.complete(prompt, echo=True, logprobs=3, max_tokens=5, temperature=1.5, seed=1).choices[0]
    scored, ids = choice.logprobs, choice.logprobs.ids
    assert bytes(ids[:-5]) == prompt.encode() and choice.text.startswith(prompt)
    assert [bytes(token) for token in scored.bytes[:-5]] == [bytes([byte]) for byte in prompt.encode()]
    assert scored.tokens[0] == "bytes:\\xe0" and scored.text_offset[:4] == [0, 1, 1, 1]
    expected = torch.from_numpy(reference_logits(tiny, ids[:-1])).log_softmax(-1)
    assert scored.token_logprobs[0] is None and scored.top_logprobs[0] is None
    np.testing.assert_allclose(scored.token_logprobs[1:], expected[range(len(ids) - 1), ids[1:]], atol=2e-4)
    tops = [sorted(top.values(), reverse=True)[:3] for top in scored.top_logprobs[1:]]
    np.testing.assert_allclose(tops, expected.topk(3).values, atol=2e-4)

    chunks = server.complete(prompt, echo=True, logprobs=3, max_tokens=5, temperature=1.5, seed=1, stream=True)
    assert [one for chunk in chunks for one in chunk.choices[0].logprobs.token_logprobs] == scored.token_logprobs
    only_prompt = server.complete(ids[:-5], echo=True, logprobs=0, max_tokens=0)
    assert only_prompt.choices[0].logprobs.token_logprobs == scored.token_logprobs[:-5]
    assert (only_prompt.choices[0].text, only_prompt.usage.completion_tokens) == (prompt, 0)

    options = {"logprobs": True, "top_logprobs": 2, "max_tokens": 20, "temperature": 0}
    whole = server.chat(**options).choices[0].logprobs.content
    assert all(entry.bytes == [entry.id] and entry.top_logprobs[0].logprob == entry.logprob for entry in whole)
    parts = [chunk.choices[0].logprobs for chunk in server.chat(stream=True, **options)]
    assert [entry for part in parts if part for entry in part.content] == whole


@pytest.mark.parametrize(
    "fields, named",
    [
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"mirostat": 2}, "mirostat"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"n": 129}, "128"),
        ({"n": 0}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"logit_bias": {"999": 1}}, "999"),
        ({"logprobs": True, "top_logprobs": 21}, "20"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"messages": []}, "no messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "wizard"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_is_not_supported_is_a_400_that_names_it(server, fields, named, stream):
    with pytest.raises(openai.BadRequestError, match=named):
        server.chat(stream=stream, extra_body=fields)


def test_fields_without_effect_pass(server):
    parts = [{"role": "developer", "content": [{"type": "text", "text": "a"}]}, *HELLO]
    plain = server.chat([{"role": "system", "content": "a"}, *HELLO], max_tokens=5)
    extra = server.chat(parts, max_completion_tokens=5, user="u", metadata={"a": "b"}, audio=None, store=False)
    assert extra.choices == plain.choices


def test_a_long_prompt_is_refused_with_both_counts(server):
    assert server.complete(random_ids(1023), max_tokens=50).choices[0].finish_reason == "length"
    for count in [1024, 1025]:
        with pytest.raises(openai.BadRequestError, match=f"{count} tokens.* 1024") as caught:
            server.complete(random_ids(count), stream=True)
        assert caught.value.code == "context_length_exceeded"


def test_attention_summaries_are_the_librarys(server, tiny):
    seen = json.loads(server.request("/v1/inspect", {"prompt": "নদী", "layers": [1], "heads": [0, 2]}).text)
    expected = monojog.Model(tiny).inspect("নদী", [1], [0, 2])
    assert seen["tokens"] == expected.tokens and seen["top_keys"] == expected.top_keys.tolist()
    np.testing.assert_array_equal(np.float32(seen["entropy"]), expected.entropy)
    refused = server.request("/v1/inspect", {"prompt": random_ids(1000), "top_k": 1000})
    assert refused.status == 400 and "choose fewer" in refused.text


def test_several_models_and_adapters_are_served_by_name(tmp_path, tiny):
    for name, word in [("first", "river"), ("second", "ferry")]:
        monojog.train([{"prompt": "?", "completion": word}], tmp_path / name, tiny, lora=True, lr=0.02)
    with Server("-m", f"base={tiny}", "-m", f"a/1={tmp_path / 'first'}", "-m", tmp_path / "second") as server:
        names = [model.id for model in server.client.models.list()]
        assert names == ["base", "a/1", str(tmp_path / "second")]
        assert server.client.models.retrieve("a/1").max_model_len == 1024
        ask = [{"role": "user", "content": "?"}]
        with ThreadPoolExecutor(3) as pool:
            replies = list(pool.map(lambda name: server.chat(ask, name, max_tokens=9), names))
        assert [reply.model for reply in replies] == names
        assert [reply.choices[0].message.content for reply in replies[1:]] == ["river", "ferry"]
        with pytest.raises(openai.NotFoundError, match="base, a/1"):
            server.chat(model=str(tiny))


def test_a_bengali_adapter_is_served_and_its_replies_stop(tmp_path):
    pairs = [("তুমি কে?", "আমি মনোযোগ।"), ("নদী কী?", "জলের ধারা।")]
    monojog.train([{"prompt": prompt, "completion": reply} for prompt, reply in pairs], tmp_path, SMOL, lora=True)
    with Server("-m", tmp_path) as server:
        for prompt, reply in pairs:
            choice = server.chat([{"role": "user", "content": prompt}]).choices[0]
            assert (choice.message.content, choice.finish_reason) == (reply, "stop")


def test_the_chat_page_replies_and_opens_the_viewer(browser, tmp_path, tiny):
    monojog.train([{"prompt": "<b>কে?", "completion": "<i>আমি"}], tmp_path, tiny, lora=True, lr=0.02)
    with Server("-m", tmp_path, "--api-key", "sesame") as server:
        page, faults = browser.new_page(), []
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("sesame")
        page.get_by_label("Message").fill("<b>কে?")
        page.get_by_label("Message").press("Enter")
        expect(page.locator("article p")).to_have_text(["<b>কে?", "<i>আমি"])
        page.get_by_text("See attention").click()
        viewer = page.frame_locator("iframe")
        expect(viewer.locator("#text")).to_contain_text("<i>আমি")
        expect(viewer.locator("#overview button")).to_have_count(12)
        page.get_by_text("Close").click()
        page.get_by_label("Message").fill("a" * 2000)
        page.get_by_text("Send").click()
        expect(page.get_by_role("alert")).to_contain_text("context holds 1024")
        expect(page.get_by_label("Message")).to_have_value("a" * 2000)
        assert not faults
        page.close()


@pytest.mark.large
def test_the_evaluation_harness_scores_the_server_as_it_does_transformers(tmp_path):
    rows = [
        {"question": "The capital of France is", "choices": ["Paris", "Rome", "a fish"], "answer": 0},
        {"question": "Two and two make", "choices": ["five", "four", "zero"], "answer": 1},
        {"question": "বাংলাদেশের রাজধানী", "choices": ["নদী", "ভাত", "ঢাকা"], "answer": 2},
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "doc_to_text": "{{question}}",
    }
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": " {{choices[answer]}}",
            "generation_kwargs": {"until": [".", ","], "max_gen_toks": 6, "do_sample": False},
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))

    def evaluate(kind, settings):
        arguments = ["--model", kind, "--model_args", settings, "--device", "cpu", "--tasks", ",".join(tasks)]
        arguments += ["--include_path", tmp_path, "--log_samples", "--output_path", tmp_path / kind]
        subprocess.run([sys.executable, "-m", "lm_eval", *arguments], check=True, capture_output=True)
        results = json.loads(next((tmp_path / kind).rglob("results_*.json")).read_text())["results"]
        samples = [next((tmp_path / kind).rglob(f"samples_{name}_*")).read_text().splitlines() for name in tasks]
        return results, *([json.loads(line)["filtered_resps"] for line in lines] for lines in samples)

    with Server("-m", SMOL, "--dtype", "f32") as server:
        ours = evaluate("local-completions", f"model={SMOL},base_url={server.url}/v1/completions")
    theirs = evaluate("hf", f"pretrained={SMOL},dtype=float32")
    assert ours[0] == theirs[0] and ours[2] == theirs[2]
    likelihoods = [[float(choice[0]) for row in side[1] for choice in row] for side in (ours, theirs)]
    np.testing.assert_allclose(*likelihoods, rtol=1e-4)


def test_a_failure_after_the_headers_is_an_event_that_the_client_raises(folder):
    edit_tensors(folder, lambda tensors: tensors | {"model.norm.weight": torch.full((48,), torch.nan)})
    with Server("-m", folder) as server:
        stream = server.chat(stream=True)
        with pytest.raises(openai.APIError, match="not finite"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match="not finite"):
            server.chat()


def test_offsets_leave_out_a_start_token_that_is_not_echoed(tmp_path):
    save(tmp_path, llama_config(vocab_size=VOCABULARY + 2), tokenizer=marking_tokenizer(single="<|start|> $A"))
    with Server("-m", tmp_path) as server:
        choice = server.complete("abc", echo=True, logprobs=0, max_tokens=1).choices[0]
    assert choice.logprobs.text_offset == [0, 0, 1, 2, 3]
