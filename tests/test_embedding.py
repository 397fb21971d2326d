"""Embedding against sentence-transformers, through each interface."""

import json

import numpy as np
import openai
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForTextEncoding

import monojog
from checkpoints import BENGALI, ENGLISH, TEMPLATE, VOCABULARY, edit_json, relative_error, run, save
from encoders import MASK, marking_tokenizer, save_encoder
from families import ENCODERS, config_of
from runs import sentences
from servers import Server

TEXTS = [*sentences(12), ENGLISH, BENGALI, "a"]
PROMPTS = {"query": "প্রশ্ন: ", "document": "text: "}


def save_pipeline(folder, base, *steps, mode="mean", include_prompt=True, **settings):
    transformer = Transformer(str(base))
    pooling = Pooling(transformer.get_embedding_dimension(), mode, include_prompt=include_prompt)
    SentenceTransformer(modules=[transformer, pooling, *steps], **settings).save(str(folder), create_model_card=False)
    return folder


def assert_matches(folder, **options):
    expected = SentenceTransformer(str(folder)).encode(TEXTS, **options)
    assert relative_error(monojog.Model(folder).embed(TEXTS, **options), expected) < 1e-4


def cosines(left, right):
    return torch.cosine_similarity(torch.from_numpy(left), torch.from_numpy(right)).numpy()


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"))


@pytest.mark.parametrize("family", ENCODERS)
def test_a_bare_encoder_takes_the_mean(tmp_path, family):
    assert_matches(save_encoder(tmp_path, family, pad_token_id=MASK + 1))


@pytest.mark.parametrize(
    "mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", ("max", "cls")], ids=str
)
@pytest.mark.parametrize("include_prompt", [True, False])
def test_pooling_and_prompts(tmp_path, bert, mode, include_prompt):
    save_pipeline(
        tmp_path, bert, mode=mode, include_prompt=include_prompt, prompts=PROMPTS, default_prompt_name="query"
    )
    for options in [{}, {"prompt_name": "document"}, {"prompt": "other "}, {"prompt": ""}]:
        assert_matches(tmp_path, **options)


def test_dense_layers_normalising_dimensions_and_converting(tmp_path, bert):
    steps = [Dense(64, 40), Dense(40, 20, bias=False, activation_function=torch.nn.Identity()), Normalize()]
    folder = save_pipeline(tmp_path / "model", bert, *steps)
    assert_matches(folder)
    model, theirs = monojog.Model(folder), SentenceTransformer(str(folder))
    short = theirs.encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
    assert relative_error(model.embed(TEXTS, dimensions=8), short) < 1e-4
    assert np.linalg.norm(monojog.Model(bert).embed(TEXTS, normalize=True), axis=1) == pytest.approx(1)
    monojog.convert(folder, tmp_path / "small", quant="int8")
    quantised = monojog.Model(folder, quant="int8").embed(TEXTS)
    assert np.array_equal(monojog.Model(tmp_path / "small").embed(TEXTS), quantised)
    assert cosines(quantised, model.embed(TEXTS)).min() > 0.995


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("config_sentence_transformers.json", {"truncate_dim": 16}),
        ("tokenizer_config.json", {"truncation_side": "left", "model_max_length": 20}),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 20}}}),
    ],
    ids=str,
)
@pytest.mark.parametrize("has_template", [False, True])
@pytest.mark.filterwarnings("ignore:.*texts")
def test_saved_settings_and_chat_templates(tmp_path, file, settings, has_template):
    tokenizer = marking_tokenizer()
    tokenizer.chat_template = TEMPLATE if has_template else None
    base = save(tmp_path / "base", config_of("qwen3", vocab_size=VOCABULARY + 2), kind=AutoModel, tokenizer=tokenizer)
    edit_json(save_pipeline(tmp_path / "model", base, Normalize()) / file, **settings)
    ours, theirs = monojog.Model(tmp_path / "model"), SentenceTransformer(str(tmp_path / "model"))
    texts = [*TEXTS, " ".join(sentences(900))]
    for prompt in ["", "Why "]:
        expected = theirs.encode(texts, prompt=prompt)
        assert relative_error(ours.embed(texts, prompt=prompt, truncate=True), expected) < 1e-4
    edit_json(tmp_path / "model/sentence_bert_config.json", processing_kwargs={"text": {"add_special_tokens": False}})
    with pytest.raises(ValueError, match="add_special_tokens is not supported"):
        monojog.Model(tmp_path / "model").embed("a")


def test_files_of_older_releases(tmp_path, bert):
    save_pipeline(tmp_path, bert)
    flags = {"word_embedding_dimension": 64, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(flags))
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 400, "do_lower_case": true}')
    assert_matches(tmp_path)


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("qwen3", AutoModel, {}),
        ("mistral", AutoModelForCausalLM, {}),
        ("mistral", AutoModel, {"is_causal": False, "sliding_window": 8}),
        ("gemma3_text", AutoModel, {"use_bidirectional_attention": True}),
        ("t5", AutoModelForTextEncoding, {}),
    ],
)
@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
def test_other_shapes_as_embedders(tmp_path, family, kind, options, mode):
    config = config_of(family, vocab_size=VOCABULARY + 2, **options)
    base = save(tmp_path / "base", config, kind=kind, tokenizer=marking_tokenizer())
    assert_matches(save_pipeline(tmp_path / "model", base, mode=mode))


@pytest.mark.parametrize("mode", [{}, {"dtype": "bf16"}, {"quant": "int8"}, {"quant": "int4"}], ids=str)
def test_each_vector_has_the_bits_that_it_has_alone(bert, tiny, mode):
    texts = sentences(300) + TEXTS
    for folder in [bert, tiny]:
        model = monojog.Model(folder, threads=1, **mode)
        alone = np.stack([model.embed(text) for text in texts])
        for threads, step_tokens in [(2, None), (5, 30)]:
            assert np.array_equal(
                monojog.Model(folder, threads=threads, step_tokens=step_tokens, **mode).embed(texts), alone
            )
        assert np.array_equal(model.embed(map(model.encode, texts)), alone)
    assert model.embed([]).shape == (0, 48)


def test_too_long_a_text_is_refused_unless_it_may_be_cut(tmp_path, bert):
    edit_json(save_pipeline(tmp_path, bert) / "sentence_bert_config.json", max_seq_length=100)
    model = monojog.Model(tmp_path)
    assert model.embed("a" * 98).shape == (64,)
    with pytest.raises(ValueError, match="101 tokens.*100"):
        model.embed(["a", "a" * 99])
    with pytest.warns(UserWarning, match="2 of 15 texts were cut to 100 tokens"):
        cut = model.embed(TEXTS, truncate=True)
    assert relative_error(cut, SentenceTransformer(str(tmp_path)).encode(TEXTS)) < 1e-4
    refusal = run("embed", "-m", tmp_path, stdin=b"a\r\n\r\n" + b"a" * 99).stderr
    assert "line 3" in refusal and "--truncate" in refusal


def test_too_many_texts_are_refused_before_they_are_read(bert):
    assert "10000000 lines" in run("embed", "-m", bert, stdin=b"a\n" * 10_000_001).stderr


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"type": "their_code.Pooling"}, "their_code.Pooling"),
        ({"path": "../bert"}, "bert"),
        ({"path": "absent"}, "absent"),
    ],
)
def test_a_pipeline_that_cannot_be_followed_is_refused(tmp_path, bert, change, cause):
    modules = json.loads((save_pipeline(tmp_path, bert) / "modules.json").read_text())
    (tmp_path / "modules.json").write_text(json.dumps([modules[0], modules[1] | change]))
    with pytest.raises((ValueError, OSError), match=cause):
        monojog.Model(tmp_path).embed("a")


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_the_command(tmp_path, bert, encoding, ending):
    (file := tmp_path / "লেখা.txt").write_bytes(ending.join([*TEXTS, ""]).encode(encoding))
    expected, result = monojog.Model(bert).embed(TEXTS), run("embed", file, "-m", bert)
    assert np.array_equal(np.array([json.loads(line) for line in result.stdout.splitlines()], "f4"), expected)
    assert "Blank" not in result.stderr
    whole = json.loads(run("embed", file, "-m", bert, "--json").stdout)
    assert np.array_equal(np.array(whole["embeddings"], "f4"), expected) and whole["lines"] == [*range(1, 16)]
    run("embed", file, "-m", bert, "-o", tmp_path / "vectors.npy")
    assert np.array_equal(np.load(tmp_path / "vectors.npy"), expected)


def test_the_server(bert, tiny):
    model = monojog.Model(bert)
    with Server("-m", f"bert={bert}", "-m", f"tiny={tiny}") as server:
        create = server.client.embeddings.create
        for options in [{"input": TEXTS}, {"input": list(map(model.encode, TEXTS)), "encoding_format": "float"}]:
            response = create(model="bert", **options)
            assert np.array_equal(np.array([item.embedding for item in response.data], "f4"), model.embed(TEXTS))
            assert response.usage.prompt_tokens == sum(len(text.encode()) + 2 for text in TEXTS)
        assert len(create(model="tiny", input="a", dimensions=5).data[0].embedding) == 5
        for options, cause in [
            ({"input": "a" * 1023}, "1025 tokens.*1024"),
            ({"input": ["a"] * 2049}, "2048"),
            ({"input": "a", "dimensions": 65}, "from 1 to 64"),
            ({"input": "a", "extra_body": {"prompt_name": "query"}}, "no prompt called query"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                create(model="bert", **options)
        assert create(model="bert", input="a" * 1023, extra_body={"truncate": True}).usage.prompt_tokens == 1024
        with pytest.raises(openai.BadRequestError, match="encoder"):
            server.complete("a", model="bert")
