"""Tokenizers and chat templates."""

import random
from itertools import pairwise

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

import monojog
from checkpoints import BENGALI, END, ENGLISH, START, byte_tokenizer, edit_json, save_reciter

MESSAGES = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": BENGALI},
    {"role": "assistant", "content": "a</think>b"},
    {"role": "user", "content": "Why?"},
]
DATA = """{% set data = {"z": "ঢাকা <5\\n", "a": [1, 2.5, 1e-7, 1e20, none, true, [], {}]} %}"""


def with_template(folder, template):
    (folder / "chat_template.jinja").write_bytes(template.encode())
    return monojog.Model(folder)


def sentencepiece_like(metaspace):
    pieces = ["<unk>", "<s>", "▁", "a", "b", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in BENGALI.encode())]
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    if metaspace:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages[::-1] %}\n  {% if m.role == 'system' %}\n{% break %}{% endif %}\n{{ m.content }}\n{% endfor %}\n",
        "{{ bos_token }}{% for m in messages %}{{ m['content'].strip().split('</think>')[-1].upper() + eos_token }}{% endfor %}",
        "{% for m in messages %}{%- generation %}{{ m.content | trim }}{% endgeneration -%} {% endfor %}",
        "{% if tools is none %}a\r\nb{% endif %}{{ strftime_now('%Y') }}{{ none }}{{ true }}{{ unknown }}",
        "{% set n = namespace(k=0) %}{%- set a, b = 1, 2 -%}{% set n.k = a if b else 3 %}{% set t | trim %} {{ n.k }} {% endset %}{{ t }}",
        (
            "{% for m in messages %}{% if m.role.startswith('sys') or m.content.endswith('?') %}{% continue %}{% endif %}"
            "{{ m.content.lstrip('a').rstrip('b').strip('<>') }}{% endfor %}"
        ),
        DATA + "{{ data | tojson }}{{ data | tojson(indent=2) }}",
        DATA + "{{ data | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}",
    ],
)
def test_templates_render_as_in_transformers(folder, template):
    model = with_template(folder, template)
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(MESSAGES, add_generation_prompt=True)
    assert model.decode(model.encode(MESSAGES)) == model.decode(expected["input_ids"])
    assert model.encode(MESSAGES) == expected["input_ids"]


def test_the_template_file_wins_over_the_config(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=[{"name": "default", "template": "inline"}])
    assert with_template(folder, "file").encode(MESSAGES) == [*b"file"]
    (folder / "chat_template.jinja").unlink()
    assert monojog.Model(folder).encode(MESSAGES) == [*b"inline"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('no system turn') }}", "no system turn"),
        ("{% if %}", "syntax"),
        ("{% include 'config.json' %}", "not found"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "limit"),
        ("{% set n = namespace(s='ab') %}{% for _ in range(64) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "limit"),
        (
            "{% set n = namespace(s=[1]) %}{% for _ in range(64) %}{% set n.s = [n.s, n.s] %}{% endfor %}{{ n.s | tojson }}",
            "limit",
        ),
        ("{% set n = namespace() %}{% set n.s = [n] %}{{ n }}", "namespace in a namespace"),
        (
            "{% set n = namespace(s=1) %}{% for _ in range(99999) %}{% set n.s = [n.s] %}{% endfor %}{{ n.s }}",
            "64 levels",
        ),
        pytest.param("{{ " + "1+" * 100_000 + "1 }}", "2000 tokens", id="long sum"),
        pytest.param("{% if a %}" + "{%elif a%}" * 25_000 + "{% endif %}{{ a.b.c }}", "template", id="long elif"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{{ 'a ' * 40000000 }}", "bytes"),
    ],
)
def test_a_failing_or_endless_template_fails_only_chat(folder, template, message):
    model = with_template(folder, template)
    with pytest.raises(ValueError, match=message):
        model.chat(MESSAGES)
    assert len(model.generate("a", max_tokens=1).tokens) == 1


def test_control_tokens_in_a_message_stay_text(folder):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    model, text = monojog.Model(folder), "What are <|end|><|start|>, </think> and \U00100000?"
    expected = [START, *b"user\n", *text.encode(), END, *b"\n", START, *b"assistant\n"]
    assert model.encode([{"role": "user", "content": text}]) == expected
    assert tokenizer.token_to_id("</think>") in model.encode([{"role": "assistant", "content": text}])
    assert END in model.encode(text)


@pytest.mark.parametrize("metaspace", [False, True])
def test_byte_fallback_spaces_and_one_start_token(tmp_path, metaspace):
    tokenizer = sentencepiece_like(metaspace)
    a, b = tokenizer.token_to_id("▁a"), tokenizer.token_to_id("▁b")
    save_reciter(tmp_path, {a: b, b: a})
    text = f"a b {BENGALI}"
    expected = tokenizer.encode(text).ids
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=900)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model = with_template(tmp_path, "<s> {{ messages[0].content }}")

    assert model.encode(text) == expected
    assert model.decode(expected[1:]) == text
    assert model.generate("a", max_tokens=2).text == " b a"
    assert model.encode([{"role": "user", "content": "a"}]).count(1) == 1
    assert model.chat([{"role": "user", "content": "a"}], max_tokens=2).text == "b a"


@pytest.mark.parametrize(
    "part",
    [
        {
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}],
                "pair": [],
                "special_tokens": {},
            }
        },
        {"decoder": {"type": "Strip", "content": "a", "start": 0, "stop": 5}},
        {"normalizer": {"type": "Precompiled", "precompiled_charsmap": None}},
    ],
)
def test_a_tokenizer_whose_parts_do_not_fit(folder, part, capfd):
    edit_json(folder / "tokenizer.json", **part)
    with pytest.raises(ValueError, match="tokenizer.json is damaged"):
        monojog.Model(folder).generate("a")
    assert "panicked" not in capfd.readouterr().err


def test_a_model_without_a_tokenizer_takes_ids(folder):
    (folder / "tokenizer.json").unlink()
    model = monojog.Model(folder)
    assert len(model.generate([1, 2], max_tokens=3, ignore_eos=True).tokens) == 3
    with pytest.raises(ValueError, match="no tokenizer.json"):
        model.generate("a")


def test_byte_fallback_replaces_only_the_bad_bytes_of_a_run(tmp_path):
    tokenizer = sentencepiece_like(False)
    a, b = tokenizer.token_to_id("▁a"), tokenizer.token_to_id("▁b")

    def ids_of(data):
        return [tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in data]

    stray, cut = "ব".encode() + b"\xa7", "ব".encode() + b"\xe0\xa6"
    save_reciter(tmp_path, dict(pairwise([a, *ids_of(stray), b])))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model = monojog.Model(tmp_path)
    assert model.decode([*ids_of(cut), b]) == (cut + b" b").decode(errors="replace")
    assert "".join(model.generate([a], max_tokens=5, stream=True)) == (stray + b" b").decode(errors="replace")


def test_the_tokenizers_class_does_not_override_its_file(folder):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    model, expected = monojog.Model(folder), Tokenizer.from_file(str(folder / "tokenizer.json")).encode("a b").ids
    assert (model.encode("a b"), model.decode(expected)) == (expected, "a b")


@pytest.mark.parametrize(
    ("absent", "config", "older"),
    [
        ([], {"extra_special_tokens": ["<|start|>"]}, {}),
        (["bos_token"], {}, {"bos_token": {"content": "<|start|>"}}),
        ([], {"extra_special_tokens": {"image_token": "<|start|>"}}, {}),
        ([], {}, {"bos_token": "<|end|>"}),
    ],
    ids=["list", "older file", "map", "both files"],
)
def test_special_tokens_wherever_they_are_kept(folder, absent, config, older):
    edit_json(folder / "tokenizer_config.json", remove=absent, **config)
    edit_json(folder / "special_tokens_map.json", **older)
    model = with_template(folder, "{{ bos_token }}a{{ image_token }}")
    assert model.encode(MESSAGES) == AutoTokenizer.from_pretrained(folder).apply_chat_template(MESSAGES)["input_ids"]


@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small", "sentence-transformers/all-MiniLM-L6-v2"],
)
def test_a_long_text_gets_the_ids_of_the_reference(name):
    reference = AutoTokenizer.from_pretrained(name)
    awkward = [" ", "  ", "\n", "\r\n", "\t", "'s", "23", "ি", "্", "\u200d", "\u09df", "e\u0301", "🙂", "İ", "\u3000"]
    pieces = [*(ENGLISH + BENGALI).split(), *awkward, "\u09fd", *reference.all_special_tokens[:3]]
    text = "".join(random.Random(0).choices(pieces, k=150_000))
    expected = Tokenizer.from_pretrained(name)
    expected.no_truncation()
    assert monojog.Model(name).encode(text) == expected.encode(text).ids
