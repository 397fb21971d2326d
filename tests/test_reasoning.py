"""Reasoning and calls that are marked by tokens of their own, from a model that recites them."""

import json
from itertools import pairwise

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import monojog
from checkpoints import END, TEMPLATE, VOCABULARY, byte_tokenizer, edit_json, llama_config, run, save, save_reciter
from servers import HELLO, Server

OPEN, CLOSE, CALLS = range(VOCABULARY, VOCABULARY + 3)
TOOLS = [{"type": "function", "function": {"name": "now", "description": "", "parameters": {"properties": {}}}}]
SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"


def thinking_tokenizer(template):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), eos_token="<|end|>")
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_tokens(["[TOOL_CALLS]"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def save_thinker(folder, template):
    """After a line feed it thinks "ab", and answers "c"."""
    tokenizer = thinking_tokenizer(template)
    recited = [ord("\n"), OPEN, *b" ab\t", CLOSE, *b"\rc", END]
    return save_reciter(
        folder, dict(pairwise(recited)), tokenizer, vocab_size=VOCABULARY + 3, max_position_embeddings=1024
    )


@pytest.mark.parametrize("ending", [SWITCH, "<think>"], ids=["the model opens it", "the template opens it"])
def test_reasoning_comes_apart_from_the_answer(tmp_path, ending):
    model = monojog.Model(save_thinker(tmp_path, TEMPLATE + ending))
    for options, expected in [({}, ("ab", "c")), ({"stop": "a"}, ("ab", "c")), ({"max_tokens": 4}, ("ab", ""))]:
        reply = model.chat(HELLO, **options)
        assert (reply.reasoning, reply.text) == expected
    assert "".join(model.chat(HELLO, stream=True)) == "c"
    assert model.generate("\n").text == "<think> ab\t</think>\rc"
    held = model.chat(HELLO, schema={"const": 7})
    assert (held.reasoning, held.text) == ("ab", "7")
    called = model.chat(HELLO, tools=TOOLS, tool_choice="now")
    assert (called.reasoning, called.text, called.finish_reason) == ("ab", "", "tool_calls")
    if ending != SWITCH:
        with pytest.raises(ValueError, match="no way to switch"):
            model.chat(HELLO, thinking=False)


def test_the_server_and_the_command_have_fields_for_it(tmp_path):
    folder = save_thinker(tmp_path, TEMPLATE + SWITCH)
    with Server("-m", folder) as server:
        message = server.chat().choices[0].message
        assert (message.reasoning_content, message.content) == ("ab", "c")
        deltas = [chunk.choices[0].delta for chunk in server.chat(stream=True)]
        assert "".join(getattr(delta, "reasoning_content", None) or "" for delta in deltas) == "ab"
        for off in [{"reasoning_effort": "none"}, {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}]:
            message = server.chat(**off).choices[0].message
            assert (getattr(message, "reasoning_content", None), message.content.strip()) == (None, "c")
    assert run("run", "-m", folder, "a").stdout == "c\n"
    assert json.loads(run("run", "-m", folder, "a", "--json").stdout)["reasoning"] == "ab"
    assert not {OPEN, CLOSE} & set(monojog.Model(folder).encode([{"role": "user", "content": "<think></think>"}]))


def test_calls_after_a_control_token_with_short_ids(tmp_path):
    calls = (
        "{% if message.tool_calls %}[TOOL_CALLS][{% for call in message.tool_calls %}"
        "{% if call.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}"
        '{{ (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}{% if not loop.last %}, {% endif %}'
        "{% endfor %}]{% endif %}"
    )
    listing = "{% if tools %}{{ tools | tojson }}{% endif %}"
    folder = save_thinker(
        tmp_path, listing + TEMPLATE.replace("{{ message.content }}", "{{ message.content }}" + calls)
    )
    model = monojog.Model(folder)
    reply = model.chat(HELLO, tools=TOOLS, logit_bias={CALLS: 100, ord("["): 50}, single_call=True)
    assert reply.tokens[:2] == [CALLS, ord("[")]
    (call,) = reply.tool_calls
    assert (reply.text, call["function"]) == ("", {"name": "now", "arguments": "{}"})

    short = {"id": call["id"][-9:], "function": {"name": "now", "arguments": {}}}
    turns = [[*HELLO, {"role": "assistant", "content": "", "tool_calls": [each]}] for each in [call, short]]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        turns[1], tools=TOOLS, add_generation_prompt=True
    )
    assert model.encode(turns[0], tools=TOOLS) == expected["input_ids"]


def test_a_stop_string_ends_each_beam_of_a_model_that_could_reason(tmp_path):
    folder = save(tmp_path, llama_config(vocab_size=VOCABULARY + 3), tokenizer=thinking_tokenizer(TEMPLATE + SWITCH))
    edit_json(folder / "generation_config.json", suppress_tokens=[OPEN, *range(127, 256)], length_penalty=0.0)
    model, tokenizer = monojog.Model(folder), AutoTokenizer.from_pretrained(folder)
    theirs, ids = AutoModelForCausalLM.from_pretrained(folder), torch.tensor([model.encode(HELLO)])
    for stop in [list("abcdefgh"), list("ABCDEFGH"), list("01234567")]:
        expected = theirs.generate(ids, num_beams=4, max_new_tokens=20, stop_strings=stop, tokenizer=tokenizer)
        assert model.chat(HELLO, num_beams=4, max_tokens=20, stop=stop).tokens == expected[0, ids.shape[1] :].tolist()
