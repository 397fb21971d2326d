"""`monojog eval` against the same sums in PyTorch."""

import json
import math

import numpy as np
import pytest
import torch
from tokenizers import processors

import monojog
from checkpoints import BENGALI, ENGLISH, START, byte_tokenizer, mean_kl, reference_logits, run, save_llama

TEXT = f"{ENGLISH}\n{BENGALI}"


@pytest.mark.parametrize("opening", [[], [START]])
@pytest.mark.parametrize("context", [2, 150, 1024])
def test_every_token_is_scored_once(folder, tmp_path, opening, context):
    other = save_llama(tmp_path / "other", max_position_embeddings=1024, rms_norm_eps=0.1)
    if opening:
        tokenizer = byte_tokenizer()
        tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", START)])
        for model in [folder, other]:
            tokenizer.save(str(model / "tokenizer.json"))
    text = TEXT if context > 2 else TEXT[:6]
    found = json.loads(
        run("eval", "-", "-m", folder, "--against", other, "--context", context, "--json", stdin=text.encode()).stdout
    )

    ids, windows, start = opening + [*text.encode()], [], 0
    while start < len(ids) - 1:
        lead = opening if start else []
        windows.append((lead, ids[:-1][start : start + context - len(lead)]))
        start += len(windows[-1][1])
    logits, reference = (
        np.concatenate([reference_logits(model, lead + own)[len(lead) :] for lead, own in windows])
        for model in [folder, other]
    )
    loss = torch.nn.functional.cross_entropy(torch.from_numpy(logits), torch.tensor(ids[1:])).item()
    assert found["tokens"] == len(ids) - 1
    assert found["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert found["bits_per_byte"] == pytest.approx(loss / math.log(2), rel=1e-4)
    assert found["kl"] == pytest.approx(mean_kl(logits, reference), rel=1e-3)
    assert found["top1"] == pytest.approx((logits.argmax(-1) == reference.argmax(-1)).mean())
    assert monojog.Model(folder).eval(text, against=monojog.Model(other), context=context) == found


def test_what_cannot_be_scored_is_named(tiny, tmp_path):
    other = save_llama(tmp_path, vocab_size=300)
    assert "too short" in run("eval", "-", "-m", tiny, stdin=b"a").stderr
    assert "from 1 to 1024" in run("eval", "-", "-m", tiny, "--context", 2000, stdin=b"abc").stderr
    assert "different tokenizers" in run("eval", "-", "-m", tiny, "--against", other, stdin=b"abc").stderr
