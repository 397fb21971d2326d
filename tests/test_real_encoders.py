"""Published encoders and encoder-decoders, downloaded on first use, against transformers and sentence-transformers."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoTokenizer

import monojog
from checkpoints import BENGALI, ENGLISH, reference, relative_error
from runs import sentences

MINI, MULTILINGUAL = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)
TEXTS = [ENGLISH, BENGALI, " Café  ２０ ﬁ\t🙂 ", "ড\u09bc র\u200d্যাব", *sentences(20)]
ARTICLE = (
    f"{ENGLISH} Engineers from the district office reached the landing at noon and found that the current had torn "
    "away two of the four mooring posts. They said that new posts could be driven within a week if the water fell. "
    "Until then, pupils who cross the river for school will take lessons in the market hall, and a police launch "
    "will carry the sick to the hospital on the far bank. Traders said that the price of rice had already risen."
)


def large(name):
    return pytest.param(name, marks=pytest.mark.large)


@pytest.mark.parametrize("name", [MINI, large(MULTILINGUAL), large("intfloat/e5-small-v2")])
@pytest.mark.filterwarnings("ignore:.*texts")
def test_embeddings(name):
    texts = [*TEXTS, ARTICLE * 6]
    expected = SentenceTransformer(name).encode(texts)
    assert relative_error(monojog.Model(name).embed(texts, truncate=True), expected) < 1e-4
    quantised = monojog.Model(name, quant="int8").embed(texts, truncate=True)
    assert torch.cosine_similarity(torch.from_numpy(quantised), torch.from_numpy(expected)).min() > 0.995


def test_the_limit_is_not_the_tokenizers_and_lost_vowel_signs_are_reported():
    model = monojog.Model(MINI)
    assert len(model.encode("a " * 200)) == 202 and len(model.encode("a")) == 3
    with pytest.raises(ValueError, match="257 tokens.*256"):
        model.embed("a " * 255)
    with pytest.warns(UserWarning, match="vowel signs"):
        assert np.array_equal(*model.embed(["কুল", "কল"]))


@pytest.mark.filterwarnings("ignore:.*texts")
def test_reranking():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "Why did the boat stop?"
    expected = CrossEncoder(name).predict([(query, text) for text in TEXTS])
    assert relative_error(monojog.Model(name).rerank(query, TEXTS), expected) < 1e-4


@pytest.mark.large
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-multilingual-cased",
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
@pytest.mark.filterwarnings("ignore:.*texts")
def test_masked_language_models(name):
    model, tokenizer, theirs = (
        monojog.Model(name),
        AutoTokenizer.from_pretrained(name),
        reference(name, AutoModelForMaskedLM),
    )
    for text in [ENGLISH.replace("morning", tokenizer.mask_token), BENGALI.replace("সকালে", tokenizer.mask_token)]:
        ids = tokenizer.encode(text)
        with torch.no_grad():
            expected = theirs(torch.tensor([ids])).logits[0].numpy()
        assert model.encode(text) == ids
        assert relative_error(model.logits(ids), expected) < 1e-4
        assert model.fill(text)["tokens"] == [expected[ids.index(tokenizer.mask_token_id)].argmax()]


@pytest.mark.parametrize(
    "name", ["google/flan-t5-small", large("google-t5/t5-small"), large("facebook/bart-large-cnn")]
)
def test_summaries(name):
    model, tokenizer, theirs = (
        monojog.Model(name),
        AutoTokenizer.from_pretrained(name),
        reference(name, AutoModelForSeq2SeqLM),
    )
    text = f"summarize: {ARTICLE}"
    ids = torch.tensor([tokenizer.encode(text)])
    for beams in [{}, {"num_beams": 3}]:
        expected = theirs.generate(ids, max_new_tokens=80, **beams)
        reply = model.generate(text, max_tokens=80, **beams)
        assert reply.tokens == expected[0, 1:].tolist()
        assert (
            reply.text.strip()
            == tokenizer.decode(expected[0], skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()
        )
    with torch.no_grad():
        logits = theirs(ids, decoder_input_ids=expected).logits[0].numpy()
    assert relative_error(model.logits(text, reply=reply), logits) < 1e-4


def test_unknown_words_are_reported():
    tokenizer = AutoTokenizer.from_pretrained(MINI)
    assert tokenizer.unk_token_id in tokenizer.encode("a 🙂")
    with pytest.warns(UserWarning, match="1 of 2 texts .* cannot spell"):
        monojog.Model(MINI).embed(["a", "a 🙂"])
