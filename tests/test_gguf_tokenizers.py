"""Tokenizers rebuilt from GGUF, against the ones that they were made from."""

import io
import json
import unicodedata
from pathlib import Path

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import Qwen2Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

import monojog
from checkpoints import BENGALI, END, ENGLISH, START, save_reciter
from gguf_files import byte_level_metadata, save_gguf

TEXTS = [
    ENGLISH,
    BENGALI,
    "\u09df \u09af\u09bc ক\u09cb ক\u09c7\u09be র\u200d্যাব ১২৩৪। কিন্তু",
    "  It's 2027,\r\n\r\n\tTHEY'LL say:   12345 ফেরি 🙂 ",
    "",
]


def rebuilt(tiny, tmp_path, metadata):
    return monojog.Model(save_gguf(tmp_path / "model.gguf", tiny, metadata))


@pytest.mark.parametrize(
    ("name", "splitting"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("distilbert/distilgpt2", "gpt-2")]
)
def test_published_tokenizers(tiny, tmp_path, name, splitting):
    path = hf_hub_download(name, "tokenizer.json")
    model = rebuilt(tiny, tmp_path, byte_level_metadata(json.loads(Path(path).read_text()), splitting))
    for text in [*TEXTS, "a<|endoftext|>b<|im_end|>"]:
        assert model.encode(text) == Tokenizer.from_file(path).encode(text).ids


def qwen2():
    tokenizer = Qwen2Tokenizer().backend_tokenizer
    assert isinstance(tokenizer.normalizer, normalizers.NFC)
    return tokenizer


def llama3():
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    words = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


@pytest.mark.parametrize(("make", "splitting"), [(qwen2, "qwen2"), (llama3, "llama-bpe")])
def test_normalising_and_splitting_follow_their_name(tiny, tmp_path, make, splitting):
    pipeline, tokenizer = make(), Tokenizer(models.BPE(ignore_merges=make is llama3))
    for step in ["normalizer", "pre_tokenizer", "post_processor"]:
        setattr(tokenizer, step, getattr(pipeline, step))
    trainer = trainers.BpeTrainer(
        vocab_size=450, special_tokens=["<s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    tokenizer.train_from_iterator(TEXTS * 2, trainer)
    metadata = byte_level_metadata(json.loads(tokenizer.to_str()), splitting) | {"tokenizer.ggml.bos_token_id": 0}
    model = rebuilt(tiny, tmp_path, metadata)
    for text in TEXTS:
        assert model.encode(text) == tokenizer.encode(text).ids
        if make is qwen2:
            assert model.decode(model.encode(text)) == unicodedata.normalize("NFC", text)
    long = "".join(TEXTS) * 50
    assert model.encode(long) == tokenizer.encode(long).ids


def test_sentencepiece(tiny, tmp_path):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([ENGLISH, BENGALI] * 3),
        model_writer=trained,
        model_type="bpe",
        vocab_size=480,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(pieces.vocab_size())
    kinds = {2: pieces.is_unknown, 3: pieces.is_control, 6: pieces.is_byte, 1: lambda _: True}
    keys = {
        "model": "llama",
        "tokens": [pieces.id_to_piece(id) for id in ids],
        "scores": [pieces.get_score(id) for id in ids],
        "token_type": [next(kind for kind, holds in kinds.items() if holds(id)) for id in ids],
        "bos_token_id": pieces.bos_id(),
        "unknown_token_id": pieces.unk_id(),
    }
    model = rebuilt(tiny, tmp_path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    for text in TEXTS:
        assert model.encode(text) == pieces.encode(text, add_bos=True)
        assert model.decode(model.encode(text)[1:]) == text


def test_without_scores_runs_of_spaces_merge_last(tiny, tmp_path):
    keys = {"model": "llama", "tokens": ["▁▁", "▁b", "▁", "b"], "scores": [-1000.0] * 4, "token_type": [1] * 4}
    assert rebuilt(tiny, tmp_path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}).encode(" b") == [
        2,
        1,
    ]


@pytest.mark.parametrize(
    ("key", "value", "cause"), [("pre", "novel", "novel"), ("pre", None, "tokenizer.ggml.pre"), ("model", "t5", "t5")]
)
def test_an_unknown_tokenizer_is_not_guessed(tiny, tmp_path, key, value, cause):
    model = rebuilt(tiny, tmp_path, {f"tokenizer.ggml.{key}": value})
    assert len(model.generate([1, 2], max_tokens=3).tokens) == 3
    with pytest.raises(ValueError, match=cause):
        model.encode("a")


def test_the_token_that_ends_a_turn_ends_a_reply(tmp_path):
    folder = save_reciter(tmp_path / "model", {ord("\n"): ord("a"), ord("a"): END})
    model = rebuilt(folder, tmp_path, {"tokenizer.ggml.eos_token_id": START})
    assert model.chat([{"role": "user", "content": "x"}], max_tokens=9).tokens == [ord("a"), END]
