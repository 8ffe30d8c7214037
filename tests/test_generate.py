"""POST /generate, on a real server."""

import json
import re
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import GenerationConfig
from transformers.generation import logits_process as warpers

from tests import models, oracle
from tests.servers import raw_post, wait_until

PROMPT = [0, 40, 41, 42, 43]
TOKENIZER = models.tiny_tokenizer()


def test_the_reply(server, base, adapter_dir):
    body = {"prompt": PROMPT, "adapter": "dora", "logprobs": True, "prompt_logprobs": True}
    reply = server.generate(**body, max_new_tokens=9, ignore_eos=True)
    expected = oracle.load_peft(base, adapter_dir / "dora")
    oracle.assert_matches(expected, PROMPT, reply["token_ids"], reply["logprobs"])
    oracle.assert_matches(expected, PROMPT[:1], PROMPT[1:], reply["prompt_logprobs"][1:])
    assert reply["prompt_logprobs"][0] is None
    assert reply["text"] == TOKENIZER.decode(reply["token_ids"], skip_special_tokens=True)
    assert reply["usage"] == {"prompt_tokens": 5, "completion_tokens": 9, "cached_tokens": 0}
    assert reply["adapter_digest"] == server.admin.get("/admin/adapters/dora").json()["digest"]
    assert (reply["finish_reason"], reply["adapter"], reply["mode"]) == (
        "length",
        "dora",
        "unmerged",
    )


def test_max_tokens_defaults_to_256_or_what_the_context_leaves(server):
    for length, count in ((3, 256), (1000, 24)):
        assert len(server.generate(prompt=[5] * length, ignore_eos=True)["token_ids"]) == count


def test_messages_go_through_the_template_with_one_bos(server):
    messages = [{"role": "user", "content": "héllo"}]
    tokens = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert tokens.count(models.BOS) == 1
    chat, raw = (
        server.generate(**ask, max_tokens=5, prompt_logprobs=True)
        for ask in ({"messages": messages}, {"prompt": tokens})
    )
    assert chat["prompt_logprobs"] == raw["prompt_logprobs"]


@pytest.mark.parametrize("seed", range(6))
def test_the_stream_equals_the_whole_reply(seed, server):
    body = {"prompt": "é", "temperature": 2, "seed": seed, "max_tokens": 120, "ignore_eos": True}
    text = server.generate(**body)["text"]
    stop = text[50:54]
    for extra, expected in (({}, text), ({"stop": [stop, "never"]}, text[: text.index(stop)])):
        whole = server.generate(**body, **extra, logprobs=True)
        pieces = server.stream(**body, **extra, logprobs=True)
        assert "".join(piece["text"] for piece in pieces) == whole["text"] == expected
        for field in ("token_ids", "logprobs"):
            assert [value for piece in pieces for value in piece[field]] == whole[field]
        reasons = [piece["finish_reason"] for piece in pieces]
        assert reasons == [None] * (len(pieces) - 1) + ["stop" if extra else "length"]
        assert pieces[-1]["usage"] == whole["usage"]


def test_a_seed_gives_its_own_stream_whatever_shares_the_batch(server):
    def ask(seed):
        body = {"prompt": PROMPT, "adapter": "lora", "max_tokens": 60, "temperature": 1}
        return server.generate(**body, seed=seed, ignore_eos=True)["token_ids"]

    alone = ask(1)
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(ask, [1, 2, None, None] * 2))
    assert together[0] == together[4] == alone
    assert len(set(map(tuple, together))) == 6


def test_sampling_follows_the_filtered_distribution(server, base):
    scores = oracle.log_softmax(oracle.load_peft(base), PROMPT)[-1:]
    for warp in (
        warpers.TemperatureLogitsWarper(0.7),
        warpers.TopKLogitsWarper(12),
        warpers.TopPLogitsWarper(0.85),
        warpers.MinPLogitsWarper(0.15),
    ):
        scores = warp(None, scores)
    expected = scores[0].softmax(0)
    body = {"prompt": PROMPT, "temperature": 0.7, "top_k": 12, "top_p": 0.85, "min_p": 0.15}
    drawn = Counter(
        server.generate(**body, max_tokens=1, seed=n)["token_ids"][0] for n in range(400)
    )
    assert set(drawn) == set(expected.nonzero().flatten().tolist())
    assert all(abs(count / 400 - expected[token]) < 0.07 for token, count in drawn.items())


def test_penalties(server, base):
    model, body = oracle.load_peft(base), {"prompt": PROMPT, "max_tokens": 30, "ignore_eos": True}
    config = GenerationConfig(repetition_penalty=1.5, max_new_tokens=30, eos_token_id=[999])
    expected = model.generate(torch.tensor([PROMPT]), config)[0, 5:].tolist()
    assert server.generate(**body, repetition_penalty=1.5)["token_ids"] == expected

    reply = server.generate(**body, presence_penalty=-0.4, frequency_penalty=-0.3, logprobs=True)
    tokens = reply["token_ids"]
    for index, row in enumerate(oracle.log_softmax(model, PROMPT + tokens)[4:-1]):
        counts = torch.tensor(tokens[:index], dtype=torch.int64).bincount(minlength=len(row))
        assert tokens[index] == (row + 0.4 * (counts > 0) + 0.3 * counts).argmax()
    oracle.assert_matches(model, PROMPT, tokens, reply["logprobs"])


def test_a_json_schema_is_enforced(server):
    properties = {"ok": {"type": "boolean"}, "size": {"enum": ["é", "日本"]}}
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    for seed in range(5):
        reply = server.generate(prompt="x", seed=seed, json_schema=schema | {"type": "object"})
        value = json.loads(reply["text"])
        assert (type(value["ok"]), reply["finish_reason"]) == (bool, "stop")
        assert value["size"] in ("é", "日本")


BAD = [
    ({"prompt": "x", "adapter": "nope"}, 404, "no adapter 'nope'"),
    ({"prompt": "x", "adapter": "../dora"}, 404, "no adapter"),
    ({"prompt": "x", "adapter": ""}, 404, "no adapter"),
    ({"prompt": "x", "adaptor": "dora"}, 422, "adaptor: unknown field"),
    ({"prompt": ""}, 400, "prompt is empty"),
    ({"prompt": []}, 400, "prompt is empty"),
    ({}, 400, "exactly one"),
    ({"prompt": "x", "messages": [{"role": "user", "content": "x"}]}, 400, "exactly one"),
    ({"prompt": [1] * 1000, "max_tokens": 25}, 400, "1000 tokens and max_tokens is 25.*1024"),
    ({"prompt": "x " * 2000}, 400, "4001 tokens"),
    ({"prompt": "x " * 10**6}, 400, "about 2000000 tokens.*1024"),
    ({"prompt": [1, models.VOCAB]}, 400, f"token id {models.VOCAB}"),
    ({"prompt": [-1]}, 400, "token id -1"),
    ({"prompt": [10**30]}, 400, "token id"),
    ({"prompt": [1.5]}, 422, "prompt"),
    ({"prompt": "x", "temperature": -1}, 400, "temperature must be"),
    ({"prompt": "x", "top_p": 2}, 400, "top_p must be"),
    ({"prompt": "x", "max_tokens": -1}, 400, "max_tokens"),
    ({"prompt": "x", "max_tokens": 1, "max_new_tokens": 2}, 400, "differ"),
    ({"prompt": "x", "stop": [""]}, 400, "stop takes"),
    ({"prompt": "x", "json_schema": {"type": "nonsense"}}, 400, "schema cannot be enforced"),
    (b'{"prompt": "x"', 400, "not JSON"),
    (b'{"prompt": "\\ud800"}', 400, "not JSON"),
    (b'{"prompt": "x", "temperature": NaN}', 400, "not JSON"),
    (b"[" * 100_000, 400, "not JSON"),
    (b"[]", 422, "body"),
    (b" " * 9 * 2**20, 413, "max-body-size"),
]


@pytest.mark.parametrize(("body", "status", "message"), BAD, ids=range(len(BAD)))
def test_bad_requests_get_a_clear_error_and_disturb_nobody(body, status, message, server):
    good = {"prompt": PROMPT, "max_tokens": 100, "ignore_eos": True}
    expected = server.generate(**good)
    content = body if isinstance(body, bytes) else json.dumps(body)
    with ThreadPoolExecutor(1) as pool:
        meanwhile = pool.submit(server.generate, **good)
        headers = {"Content-Type": "application/json"}
        response = server.client.post("/generate", content=content, headers=headers)
    assert response.status_code == status
    assert set(response.json()["error"]) == {"message", "type", "code", "param"}
    assert re.search(message, response.json()["error"]["message"])
    assert meanwhile.result() == expected


def test_other_errors_have_the_same_form(server):
    for response, word in (
        (server.client.post("/generate", content='{"prompt": "x"}'), "Content-Type"),
        (server.client.get("/generate"), "/docs"),
        (server.client.get("/nowhere"), "/docs"),
    ):
        assert word in response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work(stream, server):
    before = server.metric("doraserve_requests_total", outcome="cancelled")
    body = {"prompt": "x", "model": "wide", "n": 100, "max_tokens": 1000, "ignore_eos": True}
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(raw_post("/v1/completions", body | {"stream": stream}))
        wait_until(lambda: server.metric("vllm:num_requests_running") == 100)
    wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
    assert server.metric("doraserve_requests_total", outcome="cancelled") == before + 100
    assert server.admin.get("/admin/adapters/wide").json()["in_flight"] == 0


def test_a_reader_that_stalls_does_not_hold_the_engine(server):
    before = server.metric("doraserve_requests_total", outcome="length")
    body = {"prompt": "x", "n": 20, "max_tokens": 500, "ignore_eos": True, "logprobs": 20}
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(raw_post("/v1/completions", body | {"stream": True}))
        wait_until(
            lambda: server.metric("doraserve_requests_total", outcome="length") == before + 20, 90
        )
        assert server.metric("vllm:kv_cache_usage_perc") == 0
