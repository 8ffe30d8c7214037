"""The OpenAI routes, through the official client."""

import asyncio
import json

import openai
import pydantic
import pytest

from tests import models, oracle

PROMPT = [0, 40, 41, 42, 43]
HELLO = [{"role": "user", "content": "héllo"}]
ENDLESS = {"ignore_eos": True}
TOKENIZER = models.tiny_tokenizer()


class Size(pydantic.BaseModel):
    large: bool


class Order(pydantic.BaseModel):
    size: Size
    hot: bool


TOOLS = [openai.pydantic_function_tool(Order), openai.pydantic_function_tool(Size)]


@pytest.fixture(params=["sync", "async"])
def call(request, server):
    """Calls a method of the client by its path. A stream comes back as a list."""
    options = {"base_url": f"{server.url}/v1", "api_key": "unused", "max_retries": 0}

    def method(client, path):
        for name in path.split("."):
            client = getattr(client, name)
        return client

    def blocking(path, **arguments):
        with openai.OpenAI(**options) as client:
            result = method(client, path)(**arguments)
            return list(result) if arguments.get("stream") else result

    async def awaited(path, **arguments):
        async with openai.AsyncOpenAI(**options) as client:
            result = await method(client, path)(**arguments)
            return [chunk async for chunk in result] if arguments.get("stream") else result

    return blocking if request.param == "sync" else lambda *a, **k: asyncio.run(awaited(*a, **k))


@pytest.fixture
def complete(call):
    return lambda **arguments: call("completions.create", **{"model": "dora"} | arguments)


@pytest.fixture
def chat(call):
    defaults = {"model": "dora", "messages": HELLO}
    return lambda **arguments: call("chat.completions.create", **defaults | arguments)


def test_models(call, base):
    listed = {model.id: model.parent for model in call("models.list").data}
    assert listed.items() >= {str(base): None, "dora": str(base), "lora": str(base)}.items()
    assert call("models.retrieve", model="lora").id == "lora"


def test_completions_equal_generate(complete, server, base):
    for model, adapter in (("dora", "dora"), (str(base), None)):
        reply = complete(model=model, prompt="the", user="me", extra_body=ENDLESS)
        expected = server.generate(prompt="the", adapter=adapter, max_tokens=16, **ENDLESS)
        assert (reply.model, reply.choices[0].text) == (model, expected["text"])
        assert reply.usage.total_tokens == 18


@pytest.mark.parametrize("prompts", [["the", "in"], [[3, 4], [5, 6]]])
def test_lists_of_prompts_with_n_whole_and_streamed(prompts, complete):
    arguments = {"prompt": prompts, "n": 3, "seed": 4, "max_tokens": 20, "extra_body": ENDLESS}
    whole = complete(**arguments)
    *chunks, last = complete(**arguments, stream=True, stream_options={"include_usage": True})
    texts = [""] * 6
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices]
    assert len(set(texts)) == 6
    assert (last.choices, last.usage) == ([], whole.usage)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4, 120)


def test_echo_with_logprobs(complete, base, adapter_dir):
    [choice] = complete(prompt=PROMPT, echo=True, logprobs=3, max_tokens=0).choices
    expected = oracle.load_peft(base, adapter_dir / "dora")
    found = choice.logprobs
    assert choice.text == "".join(found.tokens) == TOKENIZER.decode(PROMPT)
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    oracle.assert_matches(expected, PROMPT[:1], PROMPT[1:], found.token_logprobs[1:])
    best = oracle.log_softmax(expected, PROMPT)[0].topk(3).values.tolist()
    assert sorted(found.top_logprobs[1].values())[::-1][:3] == pytest.approx(best, abs=1e-3)
    [choice] = complete(prompt="é the", echo=True, logprobs=0, max_tokens=1).choices
    assert choice.text.startswith("é the")
    assert choice.logprobs.text_offset == [0, 0, 1, 5]


def test_bias_penalty_stop_and_min_tokens(complete):
    a, eos = str(TOKENIZER.convert_tokens_to_ids("a")), str(models.EOS)

    def text(**arguments):
        [choice] = complete(prompt="x", max_tokens=8, **arguments).choices
        return choice.text, choice.finish_reason

    assert text(logit_bias={a: 100}) == ("a" * 8, "length")
    assert text(logit_bias={a: 100}, stop="aaa") == ("", "stop")
    assert text(logit_bias={a: 50, eos: 100}, extra_body={"min_tokens": 3}) == ("aaa", "stop")
    assert text(logit_bias={a: 9}) != text(logit_bias={a: 9}, frequency_penalty=2)


def test_cache_salt(complete, request):
    def cached(salt):
        reply = complete(prompt=[7] * 70, max_tokens=1, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    name = request.node.name
    assert [cached(name), cached(name), cached(name + "!")] == [0, 64, 0]


def test_chat_whole_and_streamed(chat, server):
    arguments = {"max_completion_tokens": 30, "seed": 1, "logprobs": True, "top_logprobs": 2}
    [choice] = chat(**arguments, metadata={"a": "b"}, extra_body=ENDLESS).choices
    expected = server.generate(
        messages=HELLO, adapter="dora", seed=1, max_tokens=30, logprobs=True, **ENDLESS
    )
    assert (choice.message.role, choice.message.content) == ("assistant", expected["text"])
    assert [token.logprob for token in choice.logprobs.content] == expected["logprobs"]
    assert {len(token.top_logprobs) for token in choice.logprobs.content} == {2}
    deltas = [chunk.choices[0] for chunk in chat(**arguments, stream=True, extra_body=ENDLESS)]
    assert (deltas[0].delta.role, deltas[-1].finish_reason) == ("assistant", "length")
    assert "".join(delta.delta.content for delta in deltas) == expected["text"]
    assert [
        token for delta in deltas for token in delta.logprobs.content
    ] == choice.logprobs.content


def test_parts_tools_and_kwargs_reach_the_template(chat):
    def length(**arguments):
        return chat(max_tokens=1, **arguments).usage.prompt_tokens

    assert (
        length(messages=[{"role": "user", "content": [{"type": "text", "text": "héllo"}]}])
        == length()
    )
    assert length(extra_body={"chat_template_kwargs": {"speaker": "assistant!!"}}) == length() + 2
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    function = {"name": "f", "arguments": '{"a": 1}'}
    calls = [{"id": "1", "type": "function", "function": function}]
    history = [*HELLO, {"role": "assistant", "content": "", "tool_calls": calls}]
    history.append({"role": "tool", "tool_call_id": "1", "content": "2"})
    found = length(messages=history, tools=tools)
    function["arguments"] = {"a": 1}
    assert found == len(
        TOKENIZER.apply_chat_template(history, tools, add_generation_prompt=True)["input_ids"]
    )


def test_response_formats(call, chat):
    reply = call(
        "chat.completions.parse", model="dora", messages=HELLO, response_format=Order, seed=1
    )
    assert isinstance(reply.choices[0].message.parsed, Order)
    closing = {str(TOKENIZER.convert_tokens_to_ids("}")): 100}
    reply = chat(response_format={"type": "json_object"}, logit_bias=closing)
    assert json.loads(reply.choices[0].message.content) == {}


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "Order"}}]
)
def test_a_forced_tool_call_whole_and_streamed(choice, chat):
    arguments = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "seed": 2}
    [whole] = chat(**arguments).choices
    [made] = whole.message.tool_calls
    {"Order": Order, "Size": Size}[made.function.name].model_validate_json(made.function.arguments)
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    deltas = [chunk.choices[0] for chunk in chat(**arguments, stream=True)]
    parts = [part for delta in deltas for part in delta.delta.tool_calls or ()]
    assert (parts[0].function.name, deltas[-1].finish_reason) == (made.function.name, "tool_calls")
    assert "".join(part.function.arguments for part in parts) == made.function.arguments


def test_an_automatic_tool_call(chat, server, base, tmp_path):
    """The adapter has one added token that spells a whole call."""
    tokenizer = models.tiny_tokenizer()
    tokenizer.add_tokens(['Sure.\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'])
    tokenizer.save_pretrained(oracle.save_adapter(base, tmp_path, vocab_size=len(tokenizer)))
    server.load("caller", tmp_path).raise_for_status()
    arguments = {
        "model": "caller",
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "logit_bias": {str(len(tokenizer) - 1): 50, str(models.EOS): 100},
        "extra_body": {"min_tokens": 1},
    }
    [whole], chunks = chat(**arguments).choices, chat(**arguments, stream=True)
    server.admin.delete("/admin/adapters/caller")
    for message in (whole.message, chunks[0].choices[0].delta):
        assert (message.content, message.tool_calls[0].function.arguments) == ("Sure.", '{"a": 1}')
    assert whole.finish_reason == chunks[-1].choices[0].finish_reason == "tool_calls"


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"model": "nope"}, openai.NotFoundError, "no adapter"),
        ({"model": "nope", "stream": True}, openai.NotFoundError, "no adapter"),
        ({"max_tokens": 5000}, openai.BadRequestError, "the context holds 1024"),
        ({"n": 129}, openai.BadRequestError, "128"),
        ({"reasoning_effort": "low"}, openai.BadRequestError, "not implemented"),
        ({"messages": IMAGE}, openai.BadRequestError, "messages"),
        ({"logit_bias": {"9999": 1}}, openai.BadRequestError, "token id 9999"),
        ({"tools": TOOLS}, openai.BadRequestError, "strict"),
        ({"tool_choice": "required"}, openai.BadRequestError, "without tools"),
    ],
)
def test_errors(arguments, error, words, chat):
    with pytest.raises(error, match=words):
        chat(**arguments)


def test_completion_fields_that_are_not_implemented(complete):
    for arguments in ({"suffix": "end"}, {"best_of": 3}):
        with pytest.raises(openai.BadRequestError, match=next(iter(arguments))):
            complete(prompt="x", **arguments)
