"""Schemas and tool calls. A random model knows nothing of either, so whatever is well formed was enforced."""

import json

import jsonschema
import openai
import pydantic
import pytest
from transformers import AutoTokenizer

import monojog
from checkpoints import END, TEMPLATE, edit_json, run
from servers import HELLO, Server

CITY = {"type": "string", "enum": ["ঢাকা <5", 'a "}" b\\']}
SCHEMA = {
    "type": "object",
    "properties": {
        "city": CITY,
        "days": {"type": "integer", "minimum": 1, "maximum": 14},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["city", "days", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "আবহাওয়া", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now", "description": "", "parameters": {"properties": {}}}},
]


def template(before, key, after, most_calls=9):
    call = f'{before}{{"name": "{{{{ call.function.name }}}}", "{key}": {{{{ call.function.arguments | tojson }}}}}}{after}'
    refusal = f"{{% if message.tool_calls | length > {most_calls} %}}{{{{ raise_exception('one') }}}}{{% endif %}}"
    calls = (
        f"{{% if message.tool_calls %}}{refusal}{{% for call in message.tool_calls %}}{call}{{% endfor %}}{{% endif %}}"
    )
    listing = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
    return listing + TEMPLATE.replace("{{ message.content }}", "{{ message.content }}" + calls)


TEMPLATES = {
    "none": TEMPLATE,
    "tags": template("[call] ", "arguments", "[/call]"),
    "bare": template("", "parameters", "", 1),
}


def check_calls(calls):
    for call in calls:
        schema = next(
            tool["function"]["parameters"] for tool in TOOLS if tool["function"]["name"] == call["function"]["name"]
        )
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema | {"type": "object"})
    assert len({call["id"] for call in calls}) == len(calls) > 0


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_reply_follows_its_schema(tiny, temperature):
    model = monojog.Model(tiny)
    for seed in range(20):
        reply = model.generate(f"{seed}", schema=SCHEMA, temperature=temperature, seed=seed)
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        assert reply.finish_reason == "stop"
    number = model.generate("a", schema={"type": "integer"}, temperature=temperature, logit_bias={END: 100})
    assert isinstance(json.loads(number.text), int) and number.tokens[-1] == END
    assert model.generate("a", schema=SCHEMA, max_tokens=3).finish_reason == "length"


@pytest.mark.parametrize(
    "schema, message",
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "string"}, "x-guidance": {"lenient": True}}, "not"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 3}]}, "oneOf"),
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "string", "pattern": "(?=a)"}, "a pattern cannot be used"),
        ({"const": 2**60}, "2\\^53"),
        (json.loads('{"items":' * 70 + "{}" + "}" * 70), "limit of 64"),
        ([], "object"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(tiny, schema, message):
    with pytest.raises(ValueError, match=f"cannot be enforced: .*{message}"):
        monojog.Model(tiny).generate("a", schema=schema)


def test_stop_strings_cut_neither_json_nor_a_call(tiny):
    model = monojog.Model(tiny)
    jsonschema.validate(json.loads(model.generate("a", schema=SCHEMA, stop=['"', "}"]).text), SCHEMA)
    check_calls(model.chat(HELLO, tools=TOOLS, tool_choice="weather", stop=["\n", "}"]).tool_calls)


def test_zero_does_not_pass_an_exclusive_bound(tiny):
    eager = {ord("0"): 50, END: 60}
    reply = monojog.Model(tiny).generate(
        "a", schema={"type": "number", "exclusiveMinimum": 0}, logit_bias=eager, max_tokens=60
    )
    assert json.loads(reply.text) > 0


def test_a_refusal_names_the_tool(tiny):
    with pytest.raises(ValueError, match="in the tool odd.*uniqueItems"):
        monojog.Model(tiny).chat(
            HELLO, tools=[*TOOLS, {"name": "odd", "parameters": {"properties": {"a": {"uniqueItems": True}}}}]
        )


@pytest.mark.parametrize("kind", TEMPLATES)
def test_calls_follow_the_templates_syntax_and_the_choice(folder, kind):
    (folder / "chat_template.jinja").write_text(TEMPLATES[kind])
    model, counts = monojog.Model(folder), set()
    options = {"tools": TOOLS, "temperature": 1}
    for seed in range(12):
        reply = model.chat(HELLO, tool_choice="required", seed=seed, logit_bias={END: 3}, max_tokens=500, **options)
        if reply.finish_reason != "length":
            assert (reply.text, reply.finish_reason) == ("", "tool_calls")
            check_calls(reply.tool_calls)
            counts.add(len(reply.tool_calls))
    assert counts == {1} if kind == "bare" else len(counts) > 1
    opening = {"none": '<tool_call>\n{"name": "now", "arguments"', "tags": '[call] {"name": "now", "arguments"'}
    named = model.chat(HELLO, tool_choice="now", **options)
    assert model.decode(named.tokens).startswith(opening.get(kind, '{"name": "now", "parameters": {}}'))
    assert [call["function"] for call in named.tool_calls] == [{"name": "now", "arguments": "{}"}]
    assert len(model.chat(HELLO, tool_choice="required", single_call=True, **options).tool_calls) == 1
    unused = model.chat(HELLO, tool_choice="none", max_tokens=20, **options)
    assert not unused.tool_calls and unused.prompt_tokens == named.prompt_tokens > len(json.dumps(SCHEMA)) / 2


def test_words_may_come_before_a_call(tmp_path, folder):
    (folder / "chat_template.jinja").write_text(TEMPLATES["tags"])
    listing = AutoTokenizer.from_pretrained(folder).apply_chat_template
    rows = [
        {
            "text": listing(
                [{"role": "user", "content": ask}], tools=TOOLS[1:], add_generation_prompt=True, tokenize=False
            )
            + reply
        }
        for ask, reply in [("1", "ঠিক [c [call] nonsense"), ("2", "No [cal")]
    ]
    monojog.train(rows, tmp_path / "out", folder, steps=200, lr=0.005)
    model = monojog.Model(tmp_path / "out")
    called = model.chat([{"role": "user", "content": "1"}], tools=TOOLS[1:], single_call=True)
    assert (called.text, called.finish_reason, len(called.tool_calls)) == ("ঠিক [c ", "tool_calls", 1)
    plain = model.chat([{"role": "user", "content": "2"}], tools=TOOLS[1:])
    assert (plain.text, plain.finish_reason, plain.tool_calls) == ("No [cal", "stop", [])


def test_a_replayed_call_renders_as_in_transformers(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATES["tags"])
    arguments = {"z": "ঢাকা <5", "a": 1}

    def turns(arguments, content):
        call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        return [
            *HELLO,
            {"role": "assistant", "content": content, "tool_calls": [call]},
            {"role": "tool", "content": "rain"},
        ]

    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        turns(arguments, ""), tools=TOOLS, add_generation_prompt=True
    )
    model, options = monojog.Model(folder), {"max_tokens": 1, "prompt_logprobs": True}
    reply = model.chat(turns(json.dumps(arguments), None), tools=TOOLS, **options)
    assert [scored["token"] for scored in reply.prompt_logprobs] == expected["input_ids"][1:]
    sly = model.chat(HELLO, tools=[{"name": "a", "description": "<|end|>"}], **options)
    assert [scored["token"] for scored in sly.prompt_logprobs].count(END) == 2


def test_the_client_parses_schemas_and_streams_calls(tiny):
    class Trip(pydantic.BaseModel):
        days: int = pydantic.Field(ge=1, le=9)
        is_far: bool

    with Server("-m", tiny) as server:
        parsed = server.client.chat.completions.parse(model="any", messages=HELLO, response_format=Trip)
        assert parsed.choices[0].message.parsed == Trip.model_validate_json(
            monojog.Model(tiny).chat(HELLO, schema=Trip).text
        )
        anything = server.chat(response_format={"type": "json_object"}, logit_bias={ord('"'): 9, ord("}"): 9})
        assert isinstance(json.loads(anything.choices[0].message.content), dict)
        with pytest.raises(openai.BadRequestError, match="uniqueItems"):
            server.chat(response_format={"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}})

        options = {"tools": TOOLS[1:], "tool_choice": "required", "temperature": 1, "logit_bias": {END: 2}}
        replies = ((seed, server.chat(seed=seed, **options).choices[0]) for seed in range(99))
        seed, whole = next((seed, choice) for seed, choice in replies if len(choice.message.tool_calls) == 2)
        assert (whole.message.content, whole.finish_reason) == (None, "tool_calls")
        with server.client.chat.completions.stream(model="any", messages=HELLO, seed=seed, **options) as stream:
            streamed = stream.get_final_completion().choices[0]
        assert [call.index for call in streamed.message.tool_calls] == [0, 1] and streamed.finish_reason == "tool_calls"
        assert [(call.id, call.function.arguments) for call in streamed.message.tool_calls] == [
            (call.id, call.function.arguments) for call in whole.message.tool_calls
        ]
        assert server.chat(seed=seed, max_tokens=42, **options).choices[0].finish_reason == "length"
        *_, last = server.chat(seed=seed, max_tokens=42, stream=True, **options)
        assert last.choices[0].finish_reason == "length"
        results = [{"role": "tool", "tool_call_id": call.id, "content": "noon"} for call in whole.message.tool_calls]
        assert server.chat([*HELLO, whole.message, *results], tools=TOOLS[1:], max_tokens=1).usage.prompt_tokens > 400


def test_the_command_takes_schemas_and_tools(tmp_path, tiny):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA, indent=1), encoding="utf-16")
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    jsonschema.validate(json.loads(run("run", "-m", tiny, "--schema", tmp_path / "schema.json", "a").stdout), SCHEMA)
    calling = ["run", "-m", tiny, "--tools", tmp_path / "tools.json", "a", "--tool-choice"]
    check_calls(json.loads(run(*calling, "weather", "--json").stdout)["tool_calls"])
    assert run(*calling, "now").stdout == "now {}\n"


@pytest.mark.parametrize("inline", [False, True])
def test_a_template_for_tools_serves_when_there_are_some(folder, tmp_path_factory, inline):
    usual, for_tools = TEMPLATE + "{", TEMPLATES["tags"] + "\n"
    if inline:
        (folder / "chat_template.jinja").unlink()
        named = [{"name": "default", "template": usual}, {"name": "tool_use", "template": for_tools}]
        edit_json(folder / "tokenizer_config.json", chat_template=named)
    else:
        (folder / "chat_template.jinja").write_text(usual)
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(for_tools)
    copy, render = tmp_path_factory.mktemp("copy"), AutoTokenizer.from_pretrained(folder).apply_chat_template
    monojog.convert(folder, copy, quant="int8")
    for options in [{}, {"tools": TOOLS}]:
        expected = render(HELLO, add_generation_prompt=True, **options)["input_ids"]
        assert monojog.Model(folder).encode(HELLO, **options) == expected
        assert monojog.Model(copy).encode(HELLO, **options) == expected
