"""The worked example, and a real model's walkthrough."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from checkpoints import gpt2_config, llama_config, run, save

ROOT = Path(__file__).parents[1]
EXAMPLE = json.loads((ROOT / "crates/monojog/src/explain/the-order-was-late.json").read_text())


def explain(*arguments):
    return json.loads(run("explain", "--json", *arguments).stdout)


def test_the_examples_weights():
    rows = [[1, 0, 0, 0], [0.99, 0.01, 0, 0], [0.29, 0.36, 0.35, 0], [0.22, 0.27, 0.21, 0.30]]
    assert np.round(explain()["weights"], 2).tolist() == [rows]
    last = np.round(explain("--heads", 2)["weights"], 2)[:, -1].tolist()
    assert last == [[0.16, 0.37, 0.17, 0.30], [0.31, 0.17, 0.27, 0.25]]


@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.parametrize("causal", [True, False])
def test_every_step_matches_pytorch(heads, causal):
    found = explain("--heads", heads, *([] if causal else ["--no-causal"]))
    x = torch.tensor(EXAMPLE["x"], dtype=torch.float64)
    projected = [x @ torch.tensor(EXAMPLE[name], dtype=torch.float64) for name in ["wq", "wk", "wv"]]
    q, k, v = (matrix.view(4, heads, -1).transpose(0, 1) for matrix in projected)
    output = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(0, 1).flatten(1)
    for name, expected in zip(
        ["q", "k", "v", "scores", "output"], [*projected, q @ k.mT / q.shape[-1] ** 0.5, output], strict=True
    ):
        np.testing.assert_allclose(found[name], expected, atol=1e-12)
    assert found["kernel_difference"] < 1e-6


def test_the_steps_and_the_measured_spread_are_printed():
    printed = run("explain", "--heads", 2).stdout
    assert all(word in printed for word in ["The split", "The join", "Softmax", "fused"])
    spreads = {
        int(d): (float(raw), float(scaled)) for d, raw, scaled in re.findall(r"d = (\d+) +(\S+) +\d\S+ +(\S+)", printed)
    }
    assert spreads.keys() == {8, 64, 512}
    for size, (raw, scaled) in spreads.items():
        assert (raw, scaled) == pytest.approx((size**0.5, 1), rel=0.04)


def test_a_file_as_people_save_it(tmp_path):
    expected, path = explain(), tmp_path / "example.json"
    shouted = json.dumps({key.capitalize(): value for key, value in EXAMPLE.items()}, indent=1).replace("\n", "\r\n")
    path.write_bytes(shouted.encode("utf-8-sig"))
    assert explain(path) == expected
    path.write_text(json.dumps({name: expected[name] for name in "qkv"}))
    assert explain(path)["weights"] == expected["weights"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [[1, 2], [3]]}, "x is ragged: row 1 has 2 numbers, but row 2 has 1"),
        ({"wk": [[1] * 8] * 7}, "x is 4 × 8 and wk is 7 × 8"),
        ({"wk": [[1] * 6] * 8}, "wq is 8 × 8 and wk is 8 × 6"),
        ({"wv": None}, "wv is missing"),
        ({"wq": []}, "wq must be a list"),
        ({"x": [["1"]]}, "row 1, column 1 of x"),
        ({"x": [[1e300] * 8] * 4}, "within"),
        ({"tokens": ["a"]}, "tokens has 1 labels, but the matrices have 4 rows"),
        ({"wo": [[1]]}, "wo"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, change, message):
    (tmp_path / "wrong.json").write_text(json.dumps(EXAMPLE | change))
    result = run("explain", tmp_path / "wrong.json")
    assert result.returncode == 1
    assert "wrong.json" in result.stderr
    assert message in result.stderr


def test_wrong_flags_are_named():
    assert "divide the 8 columns" in run("explain", "--heads", 3).stderr
    assert "only with --text" in run("explain", "-m", "some/model").stderr


@pytest.mark.parametrize(
    ("config", "positions"), [(llama_config(), "rotary positions"), (gpt2_config(), "a row for each position")]
)
def test_a_real_model_from_tokens_to_the_next_token(tmp_path, config, positions):
    text = "আমি eat"
    found = explain("-m", save(tmp_path, config), "--text", text)
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
        expected = model(torch.tensor([[*text.encode()]]), output_attentions=True)
    top = expected.logits[0, -1].softmax(-1).topk(10)
    assert [token["id"] for token in found["next_tokens"]] == top.indices.tolist()
    np.testing.assert_allclose([token["probability"] for token in found["next_tokens"]], top.values, rtol=1e-4)
    np.testing.assert_allclose(found["weights"], expected.attentions[0][0], atol=1e-5)
    last_row = torch.tensor(found["scores"])[:, -1].softmax(-1)
    np.testing.assert_allclose(last_row, expected.attentions[0][0, :, -1], atol=1e-5)

    printed = " ".join(run("explain", "-m", tmp_path, "--text", text).stdout.split())
    steps = [
        "# Tokens",
        "# Embeddings",
        "Normalised",
        "heads",
        "residual connection",
        "feed-forward",
        "# The stack",
        "# The next",
    ]
    assert re.search(".*".join(steps), printed)
    assert positions in printed
    without, with_positions = map(float, re.findall(r"largest difference is ([\d.]+)", printed))
    assert without == 0 < with_positions


@pytest.mark.parametrize("guide", ["guide.md", "guide.bn.md"])
def test_the_guides_code_runs_and_its_files_exist(guide, monkeypatch, capsys):
    text = (ROOT / "docs" / guide).read_text()
    monkeypatch.chdir(ROOT)
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})  # noqa: S102
    assert capsys.readouterr().out in text
    links = re.findall(r"\]\(([^)#]+)", text)
    assert len(links) > 9
    assert [link for link in links if not (ROOT / "docs" / link).exists()] == []
