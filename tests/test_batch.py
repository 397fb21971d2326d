"""`monojog batch`."""

import json
import subprocess

import pytest
from transformers import AutoModelForSeq2SeqLM

import monojog
from checkpoints import VOCABULARY, command, run, save
from encoders import marking_tokenizer
from families import config_of
from runs import sentences, write_rows
from servers import HELLO, wait_until

PROMPTS = ["নদী কী?", 'Say "a, b"', "7"]


def results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def user(prompt):
    return [{"role": "user", "content": prompt}]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.txt", "\ufeff" + "\r\n\r\n".join(PROMPTS)),
        ("a.jsonl", "\n".join(json.dumps({"id": 1, "Prompt": prompt}) for prompt in PROMPTS)),
        ("a.json", json.dumps([{"messages": user(prompt)} for prompt in PROMPTS])),
        ("a.csv", 'Our prompts\r\nid;Question\r\n1;নদী কী?\r\n;\r\n2;"Say ""a, b"""\r\n3;7\r\n'),
    ],
)
def test_every_form_gives_each_prompts_own_reply_in_order(tmp_path, tiny, name, content):
    (tmp_path / name).write_bytes(content.encode())
    sampling = ["--max-tokens", 12, "--temperature", 1, "--seed", 4, "--system", "Be brief."]
    done = run("batch", tmp_path / name, "-o", tmp_path / "out.jsonl", "-m", tiny, "--json", *sampling)
    assert json.loads(done.stdout)["done"] == 3
    model, system = monojog.Model(tiny), [{"role": "system", "content": "Be brief."}]
    expected = [model.chat(system + user(prompt), max_tokens=12, temperature=1, seed=4).text for prompt in PROMPTS]
    assert [result["text"] for result in results(tmp_path / "out.jsonl")] == expected


def test_a_bad_row_gets_its_own_error_and_the_rest_go_on(tmp_path, tiny):
    rows = [b'{"prompt": "a", "max_tokens": 2}', b"{", b'{"body": 1}', b"\xff", b'{"prompt": "a", "top_p": 7}']
    rows += [json.dumps({"prompt": "a" * 2000, "id": 9}).encode(), b'{"prompt": "a"}']
    (tmp_path / "a.jsonl").write_bytes(b"\n".join(rows))
    done = run("batch", tmp_path / "a.jsonl", "-o", tmp_path / "out", "-m", tiny, "--raw", "--max-tokens", 30)
    assert done.returncode == 0 and "5 of the rows failed" in done.stderr
    first, *bad, last = results(tmp_path / "out")
    assert (first["completion_tokens"], last["line"]) == (2, 7)
    assert last["text"] == monojog.Model(tiny).generate("a", max_tokens=30).text
    for result, word in zip(bad, ["not JSON", 'no "prompt"', "UTF-8", "top_p", "2000 tokens"], strict=True):
        assert word in result["error"]["message"]
    assert bad[-1]["input"]["id"] == 9

    (tmp_path / "a.csv").write_text("prompt,max_tokens\na,3\na,b,c\na,\n")
    counts = monojog.Model(tiny).batch(tmp_path / "a.csv", tmp_path / "table", max_tokens=5)
    assert counts["failed"] == 1 and [row.get("completion_tokens") for row in results(tmp_path / "table")] == [
        3,
        None,
        5,
    ]


def test_rows_are_read_as_training_reads_them_and_no_option_is_dropped(tmp_path, tiny):
    model, system = monojog.Model(tiny), {"role": "system", "content": "Be brief."}
    ending = model.chat([system, *user("a")], max_tokens=9).text[3]
    rows = [
        ["a list"],
        {"instruction": "Sum up.", "context": "Rain.", "system_prompt": "Be long."},
        {"prompt": "a", "stop": ending},
        {"prompt": "a", "stop": "\n", "logit_bias": {"10": 100}},
        {"messages": [system, *user("a")], "system": "Twice."},
    ]
    model.batch(write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out", system="Be brief.", max_tokens=9)
    listed, joined, stopped, at_once, twice = results(tmp_path / "out")
    assert "error" in listed and "have one too" in twice["error"]["message"]
    assert (
        joined["text"] == model.chat([system | {"content": "Be long."}, *user("Sum up.\n\nRain.")], max_tokens=9).text
    )
    assert (stopped["finish_reason"], at_once["finish_reason"], at_once["text"]) == ("stop", "stop", "")


def test_what_every_row_would_fail_on_is_refused_before_any(tmp_path, tiny):
    (tmp_path / "a.txt").write_text("a\n")
    (tmp_path / "a.csv").write_text("prompt,prompt\na,b\n")
    for name, options, cause in [("a.txt", {"top_p": 7}, "top_p"), ("a.csv", {}, "two columns")]:
        with pytest.raises(ValueError, match=cause):
            monojog.Model(tiny).batch(tmp_path / name, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_openais_batch_format(tmp_path, tiny):
    bodies = [
        ("/v1/chat/completions", {"model": "any", "messages": HELLO, "max_tokens": 4, "n": 2}),
        ("/v1/completions", {"prompt": "a", "mirostat": 1}),
        ("/v1/images", {}),
        ("/v1/completions", {"prompt": "a", "logprobs": 1}),
    ]
    rows = [
        {"custom_id": f"r{index}", "method": "POST", "url": url, "body": body}
        for index, (url, body) in enumerate(bodies)
    ]
    model = monojog.Model(tiny)
    assert model.batch(write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out")["failed"] == 2
    lines = results(tmp_path / "out")
    assert [(line["custom_id"], line["response"]["status_code"]) for line in lines] == [
        ("r0", 200),
        ("r1", 400),
        ("r2", 400),
        ("r3", 200),
    ]
    assert lines[0]["response"]["body"]["choices"][1]["message"]["content"] == model.chat(HELLO, max_tokens=4).text
    assert lines[0]["error"] is None and lines[1]["error"]["param"] == "mirostat"


def test_after_kills_nothing_is_lost_or_doubled(tmp_path, tiny):
    rows = [{"prompt": text, "max_tokens": 1 + index * 7 % 90} for index, text in enumerate(sentences(1500))]
    data, out = write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out"
    arguments = ["batch", data, "-m", tiny, "--temperature", 1, "--seed", 0, "-o"]
    out.touch()
    for _ in range(3):
        size = out.stat().st_size
        with subprocess.Popen(command(*arguments, out)) as process:
            wait_until(lambda size=size: out.stat().st_size > size + 5000)
            process.kill()
        out.write_bytes(out.read_bytes()[:-7])
    assert 0 < json.loads(run(*arguments, out, "--json").stdout)["resumed"] < 1500
    run(*arguments, tmp_path / "whole")
    assert out.read_bytes() == (tmp_path / "whole").read_bytes() and len(results(out)) == 1500
    assert json.loads(run(*arguments, out, "--json").stdout)["resumed"] == 1500


def test_results_of_another_run_are_never_touched(tmp_path, tiny):
    data, out, model = tmp_path / "a.txt", tmp_path / "out", monojog.Model(tiny)
    data.write_text("a\nb\n")
    model.batch(data, out, max_tokens=2)
    (tmp_path / "b.txt").write_text("a\nc\n")
    before = out.read_bytes()
    for change, message in [
        (lambda: model.batch(data, out, max_tokens=3), "other options"),
        (lambda: model.batch(tmp_path / "b.txt", out, max_tokens=2), "other rows"),
        (lambda: monojog.Model(tiny, quant="int8").batch(data, out, max_tokens=2), "another model"),
        (lambda: model.batch(data, data), "exists already"),
    ]:
        with pytest.raises(ValueError, match=message):
            change()
    assert out.read_bytes() == before and data.read_text() == "a\nb\n"
    out.write_bytes(before.splitlines(keepends=True)[1])
    with pytest.raises(ValueError, match="not the result of line 1"):
        model.batch(data, out, max_tokens=2)


def test_a_prompt_that_was_cut_is_marked_and_counted(tmp_path):
    config = config_of("bart", vocab_size=VOCABULARY + 2)
    model = monojog.Model(save(tmp_path / "model", config, kind=AutoModelForSeq2SeqLM, tokenizer=marking_tokenizer()))
    (tmp_path / "a.txt").write_text("a\n" + "a" * 5000)
    assert model.batch(tmp_path / "a.txt", tmp_path / "out", truncate=True, max_tokens=2)["warned"] == 1
    assert ["were cut" in str(result.get("warnings")) for result in results(tmp_path / "out")] == [False, True]
    with pytest.raises(ValueError, match="log-probabilities"):
        model.batch(tmp_path / "a.txt", tmp_path / "other", logprobs=1)
