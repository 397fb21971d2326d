"""Encoders against transformers in f32: their states, their attention, filling blanks and reranking."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

import monojog
from checkpoints import BENGALI, ENGLISH, edit_json, edit_tensors, random_ids, reference, relative_error, run
from encoders import MASK, save_encoder
from families import ENCODERS
from runs import sentences
from servers import Server

FAMILIES = pytest.mark.parametrize("family", ENCODERS)
# RoBERTa does not count its padding token, 1, among the positions.
IDS = [*random_ids(150), 1, 1, *random_ids(148, 1)]
DOCUMENTS = sentences(20)


def save_reranker(folder, family="bert", **options):
    return save_encoder(folder, family, AutoModelForSequenceClassification, num_labels=1, **options)


@FAMILIES
@pytest.mark.parametrize("tied", [True, False])
def test_logits_states_and_attention(tmp_path, family, tied):
    save_encoder(tmp_path, family, AutoModelForMaskedLM, tie_word_embeddings=tied)
    with torch.no_grad():
        found = reference(tmp_path, AutoModelForMaskedLM)(
            torch.tensor([IDS]), output_attentions=True, output_hidden_states=True
        )
    model = monojog.Model(tmp_path, step_tokens=16)
    seen = model.inspect(IDS, hidden_states=True)
    assert relative_error(model.logits(IDS), found.logits[0].numpy()) < 1e-4
    assert np.abs(seen.attention - torch.cat(found.attentions).numpy()).max() < 1e-4
    assert relative_error(seen.hidden_states, torch.cat(found.hidden_states[1:]).numpy()) < 1e-4
    assert np.array_equal(model.inspect(IDS, rows=[7]).attention, seen.attention[:, :, [7]])


def test_the_first_checkpoints_name_a_norms_weights_otherwise(tmp_path):
    expected = monojog.Model(save_encoder(tmp_path, kind=AutoModelForMaskedLM)).logits(IDS)

    def rename(name):
        return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    edit_tensors(tmp_path, lambda tensors: {rename(name): tensor for name, tensor in tensors.items()})
    assert np.array_equal(monojog.Model(tmp_path).logits(IDS), expected)


def test_run_fills_each_blank(tmp_path):
    folder, text = save_encoder(tmp_path, kind=AutoModelForMaskedLM), "নদী [MASK] a <mask>"
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder).encode(text.replace("<mask>", "[MASK]")))
    with torch.no_grad():
        best = reference(folder, AutoModelForMaskedLM)(ids[None]).logits[0, ids == MASK].softmax(-1).topk(3)
    filled = monojog.Model(folder).fill(text, top_k=3)
    assert [[choice["id"] for choice in blank] for blank in filled["blanks"]] == best.indices.tolist()
    assert [choice["probability"] for choice in filled["blanks"][1]] == pytest.approx(best.values[1].tolist(), rel=1e-3)
    assert json.loads(run("run", "-m", folder, "--json", text).stdout)["tokens"] == best.indices[:, 0].tolist()
    assert run("run", "-m", folder, text).stdout == filled["text"] + "\n"
    for arguments, cause in [(["no blank"], "write [MASK]"), ([text, "--seed", 1], "only --top-k")]:
        assert cause in run("run", "-m", folder, *arguments).stderr


@FAMILIES
def test_reranking(tmp_path, family):
    folder = save_reranker(tmp_path, family, **{"pad_token_id": MASK + 1} if "roberta" in family else {})
    expected = CrossEncoder(str(folder)).predict([(BENGALI[:20], document) for document in DOCUMENTS])
    assert np.abs(monojog.Model(folder).rerank(BENGALI[:20], DOCUMENTS) - expected).max() < 1e-5
    assert np.abs(monojog.Model(folder, quant="int8").rerank(BENGALI[:20], DOCUMENTS) - expected).max() < 0.05


def test_a_pair_that_is_too_long_is_refused_or_cut_as_transformers_cuts_it(tmp_path):
    folder = save_reranker(tmp_path, max_position_embeddings=64)
    model, theirs = monojog.Model(folder), CrossEncoder(str(folder), max_length=64)
    with pytest.raises(ValueError, match=f"1.*{len(ENGLISH) + 8} tokens.*64"):
        model.rerank("river", ["a", ENGLISH])
    for query, long in [
        ("river", ENGLISH),
        (ENGLISH[::-1], ENGLISH),
        (ENGLISH * 2, ENGLISH * 80),
        (ENGLISH * 80, ENGLISH * 2),
    ]:
        with pytest.warns(UserWarning, match="of 2 texts were cut to 64"):
            scores = model.rerank(query, ["a", long], truncate=True)
        assert np.abs(scores - theirs.predict([(query, "a"), (query, long)])).max() < 1e-5


def test_the_command_and_the_server_rerank(tmp_path):
    folder = save_reranker(tmp_path)
    scores = monojog.Model(folder).rerank("নদী", DOCUMENTS)
    best = np.argsort(-scores, kind="stable")[:3].tolist()
    shown = run("rerank", "নদী", "-m", folder, "--top", 3, stdin="\n".join(DOCUMENTS).encode()).stdout
    assert shown.splitlines() == [f"{scores[index]:.4f}\t{DOCUMENTS[index]}" for index in best]
    with Server("-m", folder) as server:
        body = {"query": "নদী", "documents": [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]], "top_n": 3}
        results = json.loads(server.request("/v1/rerank", body | {"return_documents": True}).text)["results"]
        assert [(result["index"], result["document"]["text"]) for result in results] == [
            (i, DOCUMENTS[i]) for i in best
        ]
        assert [np.float32(result["relevance_score"]) for result in results] == scores[best].tolist()
        for change, cause in [
            ({"documents": []}, "from 1"),
            ({"query": 1}, "query"),
            ({"rank_fields": ["a"]}, "rank_"),
        ]:
            refusal = server.request("/v1/rerank", body | change)
            assert (refusal.status, cause in refusal.text) == (400, True)


def test_what_an_encoder_cannot_do_is_refused_by_name(tmp_path, tiny):
    folder = save_encoder(tmp_path / "bert", kind=AutoModel)
    model = monojog.Model(folder)
    for job, cause in [
        (lambda: model.generate("a"), "generate is not for this bert model, which is an encoder"),
        (lambda: model.eval("a b"), "not for this bert"),
        (lambda: model.logits([1]), "no output layer"),
        (lambda: model.fill("[MASK]"), "masked language model"),
        (lambda: model.rerank("a", ["b"]), "cross-encoder"),
        (lambda: monojog.Model(tiny).rerank("a", ["b"]), "cross-encoder"),
        (lambda: model.inspect("a", part="cross"), "cross"),
        (lambda: model.inspect([1] * 1025), "1025 tokens.*1024"),
        (lambda: monojog.train([{"text": "a"}], tmp_path / "out", folder), "bert"),
    ]:
        with pytest.raises(ValueError, match=cause):
            job()


def test_berts_absent_keys_and_its_relative_positions(tmp_path):
    expected = monojog.Model(save_encoder(tmp_path, kind=AutoModelForMaskedLM)).logits(IDS)
    edit_json(tmp_path / "config.json", remove=["layer_norm_eps", "hidden_act", "tie_word_embeddings"])
    assert np.array_equal(monojog.Model(tmp_path).logits(IDS), expected)
    edit_json(tmp_path / "config.json", position_embedding_type="relative_key")
    with pytest.raises(ValueError, match="position_embedding_type"):
        monojog.Model(tmp_path)
