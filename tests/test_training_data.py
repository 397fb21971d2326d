"""Data as people have it, and which of its tokens are learned."""

import csv
import io
import json
import re

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import monojog
from checkpoints import BENGALI, END, ENGLISH, START, TEMPLATE
from runs import EXACT, SMALL, as_example, column, mean_loss, sentences, write_rows

PAIRS = [("নদী কী?", "জলের ধারা।"), ('Say "a, b"; twice', "a, b\na, b"), ("7", "8")]
TURNS = [[{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}] for prompt, reply in PAIRS]


def first_loss(data, out, model, **options):
    monojog.train(data, out, model, **EXACT | {"steps": 1} | options)
    return column(out, "train_loss")[0]


def labelled(*parts):
    """Every second part is learned. `<` and `>` stand for the control tokens."""
    ids = [[{60: START, 62: END}.get(byte, byte) for byte in part.encode()] for part in parts]
    labels = [token if index % 2 else -100 for index, part in enumerate(ids) for token in part]
    return [token for part in ids for token in part], labels


def expected_loss(folder, examples):
    return pytest.approx(mean_loss(AutoModelForCausalLM.from_pretrained(folder), examples).item(), rel=1e-5)


def table(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


PLAIN = lines({"prompt": prompt, "completion": reply} for prompt, reply in PAIRS)
HEADER = [("prompt", "completion")]
SAME_PAIRS = {
    "plain.jsonl": PLAIN,
    "windows.JSONL": "\ufeff" + PLAIN.replace("\n", "\r\n\r\n"),
    "wide.jsonl": PLAIN.encode("utf-16"),
    "no extension": PLAIN,
    "messages.jsonl": lines({"id": 1, "Messages": turns} for turns in TURNS),
    "halves.jsonl": lines({"prompt": turns[:1], "completion": turns[1:]} for turns in TURNS),
    "sharegpt.jsonl": lines(
        {"conversations": [{"from": "human", "value": prompt}, {"from": "gpt", "value": reply}]}
        for prompt, reply in PAIRS
    ),
    "alpaca.json": json.dumps([{"instruction": a, "input": "", "output": b} for a, b in PAIRS], indent=2),
    "instances.jsonl": lines({"instruction": a, "instances": [{"input": "", "output": b}]} for a, b in PAIRS),
    "plain.csv": table(HEADER + PAIRS),
    "excel.csv": "\ufeffOur chats;\r\n\r\n" + table([(" Prompt", "COMPLETION "), *PAIRS, ("", "")], delimiter=";"),
    "tabs.tsv": table([("question", "answer"), *PAIRS], delimiter="\t").encode("utf-16"),
    "cells.csv": table([("messages",)] + [(json.dumps(turns),) for turns in TURNS]),
}


@pytest.mark.parametrize("name", SAME_PAIRS)
def test_every_form_gives_the_same_examples(tmp_path, tiny, name):
    content = SAME_PAIRS[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    examples = [labelled(f"<user\n{prompt}>\n<assistant\n", f"{reply}>") for prompt, reply in PAIRS]
    assert first_loss(tmp_path / name, tmp_path / "out", tiny) == expected_loss(tiny, examples)


# As Qwen3's does, it drops the reasoning of earlier turns and puts an empty one in the last.
REASONING = TEMPLATE.replace(
    "{{ message.content }}",
    "{% if message.role != 'assistant' %}{{ message.content }}{% elif loop.last %}[]{{ message.content }}"
    "{% else %}{{ message.content.split(']')[-1].lstrip() }}{% endif %}",
)


@pytest.mark.parametrize(
    "template, first, before_second",
    [(TEMPLATE, "[hm] ভালো আছি। >", ""), (REASONING, "ভালো আছি। >", "[]")],
    ids=["plain", "reasoning"],
)
def test_only_replies_and_their_ends_are_learned(tmp_path, folder, template, first, before_second):
    (folder / "chat_template.jinja").write_text(template)
    contents = ["সংক্ষেপে", "কেমন আছ?", "[hm] ভালো আছি। ", "আর?", "ক্ষমা", "unanswered"]
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
    parts = ["<system\nসংক্ষেপে>\n<user\nকেমন আছ?>\n<assistant\n", first, "\n<user\nআর?>\n<assistant\n" + before_second]
    rows = [{"messages": messages[: 5 if before_second else 6]}]
    assert first_loss(rows, tmp_path / "out", folder) == expected_loss(folder, [labelled(*parts, "ক্ষমা>")])


def test_without_a_template_a_completion_follows_its_prompt(tmp_path, folder):
    (folder / "chat_template.jinja").unlink()
    rows = [{"prompt": prompt, "completion": reply} for prompt, reply in PAIRS]
    examples = [labelled(prompt, reply + ">") for prompt, reply in PAIRS]
    assert first_loss(rows, tmp_path / "out", folder) == expected_loss(folder, examples)
    with pytest.raises(ValueError, match="row 1: the model has no chat template"):
        monojog.train([{"messages": TURNS[0]}], tmp_path / "chat", folder)
    with pytest.raises(ValueError, match="conversations need a model to start from; add one, such as -m"):
        monojog.train([{"messages": TURNS[0]}], tmp_path / "new")


def test_a_folder_gives_its_texts_whole_in_windows(tmp_path, tiny, capfd):
    data = tmp_path / "লেখা"
    (data / "more").mkdir(parents=True)
    (data / "a.TXT").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r")
    (data / "more" / "b.md").write_text(BENGALI, encoding="utf-8")
    for name in ["empty.txt", ".hidden.txt", "picture.png"]:
        (data / name).write_bytes(b"" if name == "empty.txt" else b"\xff")
    ids = as_example(BENGALI)[0]
    examples = [as_example("one\ntwo\n")] + [(ids[start : start + 51],) * 2 for start in range(0, len(ids) - 1, 50)]
    assert first_loss(data, data / "out", tiny, context=50) == expected_loss(tiny, examples)
    notes = capfd.readouterr().err
    assert re.search("skipped 1 file .*picture.png", notes) and re.search("dropped 1 example .*empty.txt", notes)
    # Its own log is no data.
    monojog.train(data, data / "out", tiny, **EXACT, steps=1, context=50, resume=True)


def test_a_long_text_is_tokenised_as_it_would_be_whole(tmp_path):
    text = "\n".join(sentences(4000)) + "অ" * 20_000
    (tmp_path / "long.txt").write_bytes(text.replace("\n", "\r\n").encode())
    options = SMALL | {"tokenizer": "bpe", "epochs": 1, "val_fraction": 0}
    summary = monojog.train(tmp_path / "long.txt", tmp_path / "out", **options)
    tokens = len(AutoTokenizer.from_pretrained(tmp_path / "out").encode(text))
    # Only the run of letters has no place where a cut makes no difference.
    assert 0 <= summary["tokens"] - tokens < 20


def test_what_does_not_fit_is_counted(tmp_path, tiny, capfd):
    rows = [{"prompt": "a" * 40, "completion": "b"}, {"prompt": "a", "completion": "b" * 40}]
    kept = labelled("<user\na>\n<assistant\n", "b" * 13)
    assert first_loss(rows, tmp_path / "cut", tiny, context=32) == expected_loss(tiny, [kept])
    notes = capfd.readouterr().err
    assert "dropped 1 example whose prompt" in notes and "shortened 1 example" in notes
    with pytest.raises(ValueError, match="no example is left"):
        monojog.train(rows[:1], tmp_path / "none", tiny, context=32)
    monojog.train(rows, tmp_path / "fitted", tiny, steps=1)
    assert "warning" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", PLAIN + '\n{"text": "cut', "a.jsonl, line 5: it is not JSON"),
        ("a.jsonl", PLAIN + '{"body": "x"}', 'line 4: a row needs .* but this one has "body"'),
        ("a.jsonl", '{"prompt": "x", "completion": null}', "line 1: a row needs"),
        ("a.jsonl", '{"text": true}', '"text" must be a string'),
        ("a.jsonl", '"text"', "must be an object"),
        ("a.jsonl", '{"messages": [{"role": "narrator", "content": "x"}]}', "narrator"),
        ("a.jsonl", '{"messages": [{"role": "assistant", "content": "", "tool_calls": [1]}]}', "tool calls"),
        ("a.json", '[\n{"text": "a"},\n\n{"txt": "b"}]', "line 4: a row needs"),
        ("a.jsonl", '{"text": ' + "[" * 5000, "recursion limit"),
        (
            "a.csv",
            "title\ntext,id\r\n\r\nfine,1\r\n\r\none, two,2\r\n",
            "line 6: the header has 2 cells, but this row 3",
        ),
        ("a.csv", 'text,id\n"two\nlines",1\n\nshort\n', "line 5: .* this row 1"),
        ("a.csv", 'text\nfine\n"open\nmore\n', "line 3: a quotation mark"),
        ("a.csv", 'id, text\n1, plain\n2, "quoted"\n', "line 3: a space comes before a quotation mark"),
        ("a.csv", 'id,text\n1,"Stray\n2,more\n3,"Hi," he said\n', "line 2: a quotation mark starts"),
        ("a.csv", "review,label\nfine,0\ntext,1\nmore,0\n", "no header"),
        ("a.jsonl", '{"instruction": "a", "output": "b", "history": [["c", "d"]]}', "history"),
        ("a.csv", "body,id\nx,1\n", 'no header .* starts with "body,id"'),
        ("a.csv", "text\ncafé".encode("latin-1"), "line 2: it is not UTF-8"),
        ("a.txt", (ENGLISH + "\n").encode() * 500 + b"\xff", "line 501: it is not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", " \n", "nothing to learn"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_row_is_reported_with_its_place(tmp_path, tiny, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=message):
        monojog.train(tmp_path / name, tmp_path / "out", tiny)
    assert not (tmp_path / "out").exists()


def test_an_epoch_reads_each_example_once_and_none_that_is_held_out(tmp_path, tiny):
    texts = sentences(60)
    data = write_rows(tmp_path / "data.jsonl", [{"text": text} for text in texts])
    options = {"dtype": "f32", "lr": 1e-12, "context": 128, "batch": 1, "accumulate": 1, "val_fraction": 0.25}
    summary = monojog.train(data, tmp_path / "out", tiny, epochs=1, **options)
    counts, losses = column(tmp_path / "out", "tokens"), column(tmp_path / "out", "train_loss")
    trained = sum(loss * (after - before) for loss, before, after in zip(losses, counts, counts[1:], strict=False))
    everything = sum(len(text.encode()) for text in texts)
    total = trained + summary["val_loss_before"] * (everything - summary["tokens"])
    assert total / everything == expected_loss(tiny, [as_example(text) for text in texts])


def test_between_tabs_a_stray_quotation_mark_is_text(tmp_path, tiny):
    texts = ['"Stray', '"Hi," he said', '"Whole"']
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "\n".join(f"1\t{text}" for text in texts))
    assert first_loss(tmp_path / "a.tsv", tmp_path / "out", tiny) == expected_loss(tiny, [*map(as_example, texts)])


def test_a_prompts_own_replies_are_not_learned_and_a_plain_template_gets_an_end(tmp_path, folder):
    template = "{{ strftime_now('%Y') }}{% for m in messages %}# {{ m.content }}\n{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    rows = [{"prompt": [*TURNS[2], TURNS[2][0]], "completion": TURNS[0][1:]}]
    example = labelled("2025# 7\n# 8\n# 7\n# ", PAIRS[0][1] + ">")
    assert first_loss(rows, tmp_path / "out", folder) == expected_loss(folder, [example])


def test_each_of_a_few_texts_gives_its_end_to_be_held_out(tmp_path, tiny):
    texts = [ENGLISH[:80], ENGLISH[-40:]]
    options = {"dtype": "f32", "context": 10, "val_fraction": 0.25, "epochs": 1}
    summary = monojog.train([{"text": text} for text in texts], tmp_path, tiny, **options)
    first, second = (as_example(text)[0] for text in texts)
    held_out = [(ids,) * 2 for ids in [first[60:71], first[70:], second[30:]]]
    assert (summary["tokens"], summary["val_loss_before"]) == (90, expected_loss(tiny, held_out))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "question,answer,answer\na,b,c\n", "two columns"),
        ("a.jsonl", '{"messages": [{"role": "assistant", "content": "a", "reasoning_content": "b"}]}', "reasoning"),
    ],
)
def test_what_would_be_dropped_from_a_row_is_refused(tmp_path, tiny, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=cause):
        monojog.train(tmp_path / name, tmp_path / "out", tiny)
