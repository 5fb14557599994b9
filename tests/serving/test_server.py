"""The official client against a real server."""

import contextlib
import http.client
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from starlette.testclient import TestClient
from support import command
from vocabularies import turns

from gpt_mesh import Estimator
from gpt_mesh.serving import app, tool_calls
from gpt_mesh.serving.worker import Worker

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
TOOLS = [{"type": "function", "function": {"name": "now"}}]
# Greedy, with a penalty that rewards each token that the text has. So it never ends.
ENDLESS = {"prompt": "u:la", "max_tokens": 2000, "temperature": 0, "repetition_penalty": 0.001}


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


def sent(url, path, body=None, **headers):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=120)
    content = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, content, headers)
    return connection


def answer(url, path, body=None, **headers):
    response = sent(url, path, body, **headers).getresponse()
    return response.status, json.loads(response.read())


def sampled(capsys, model, *flags):
    status, out, _ = command(capsys, "sample", model, "--json", *flags)
    assert status == 0
    return list(map(json.loads, out.splitlines()))


def test_completions_are_the_text_of_sample_streamed_or_not(client, chat_model, capsys):
    flags = ["--prompt", "u:", "--prompt", "a", "--num-samples", 2, "--seed", 3, "--temperature", 3]
    expected = sampled(capsys, chat_model, *flags, "--max-new-tokens", 16, "--stop", "l", "--logprobs")
    asked = {"model": client.models.list().data[0].id, "prompt": ["u:", "a"], "n": 2, "seed": 3}
    asked |= {"temperature": 3, "stop": "l", "logprobs": 2}
    whole = client.completions.create(**asked)
    *chunks, last = client.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert len({result["text"] for result in expected}) > 2
    for index, (choice, result) in enumerate(zip(whole.choices, expected, strict=True)):
        parts = [one for chunk in chunks for one in chunk.choices if one.index == index]
        assert choice.text == "".join(part.text for part in parts) == result["text"]
        assert choice.finish_reason == parts[-1].finish_reason == result["finish_reason"]
        streamed = [x for part in parts for x in part.logprobs.token_logprobs]
        for logprobs in choice.logprobs.token_logprobs, streamed:
            assert logprobs == pytest.approx(result["logprobs"], abs=1e-4)
    assert whole.usage == last.usage
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (
        3,
        sum(len(x["ids"]) for x in expected),
    )


def test_a_chat_is_the_text_of_sample_with_the_models_likeliest_tokens(client, chat_model, capsys):
    (expected,) = sampled(capsys, chat_model, "--chat", "--prompt", "hi", "--temperature", 0)
    asked = {"model": chat_model, "messages": turns("hi"), "temperature": 0}
    (choice,) = client.chat.completions.create(**asked, logprobs=True, top_logprobs=3).choices
    assert (
        (choice.message.content, choice.finish_reason)
        == (expected["text"], "stop")
        == ("Héllo 🙂 there.", "stop")
    )
    pieces = [
        chunk.choices[0].delta.content for chunk in client.chat.completions.create(**asked, stream=True)
    ]
    assert "".join(pieces) == expected["text"] and len(pieces) > 4
    tokens, estimator = choice.logprobs.content, Estimator.load(chat_model)
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == expected["text"]
    logits = estimator.logits([estimator.tokenizer.encode(turns("hi")) + expected["ids"][:-1]])
    top = torch.log_softmax(torch.tensor(logits[0, -len(tokens) :]), -1).topk(3).values
    np.testing.assert_allclose([[x.logprob for x in token.top_logprobs] for token in tokens], top, atol=1e-3)


def test_tools_reach_the_template_and_a_call_comes_back_as_one(client, chat_model):
    asked = {"model": chat_model, "messages": turns("time"), "temperature": 0, "tools": TOOLS}
    whole = client.chat.completions.create(**asked)
    *before, last = (chunk.choices[0] for chunk in client.chat.completions.create(**asked, stream=True))
    assert whole.usage.prompt_tokens == len('{"name": "now"}u:time.a:')
    assert not any(part.delta.content for part in before)
    for choice, message in (whole.choices[0], whole.choices[0].message), (last, last.delta):
        (call,) = message.tool_calls
        assert (choice.finish_reason, message.content) == ("tool_calls", None)
        assert (call.function.name, call.function.arguments) == ("now", "{}")


@pytest.mark.parametrize(
    ("text", "plain", "arguments"),
    [
        (
            'Wait.\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>\n'
            + '<tool_call>{"name": "f"}</tool_call>',
            "Wait.",
            [{"a": 1}, {}],
        ),
        ('<|python_tag|>{"name": "f", "parameters": {"a": 2}}', "", [{"a": 2}]),
        ('<tool_call>{"name": "other"}</tool_call>', None, []),
        ('<tool_call>{"name": "f"}</tool_call> and more', None, []),
        ('a < b <tool_call>{"name": "f", "argu', None, []),
        ('{"answer": 4}', None, []),
    ],
)
def test_only_whole_calls_of_offered_tools_leave_the_text(text, plain, arguments):
    rest, calls = tool_calls.split(text, ["f"])
    assert rest == (text if plain is None else plain)
    assert [json.loads(call["function"]["arguments"]) for call in calls] == arguments
    settled = [tool_calls.settled(text[:count]) for count in range(len(text) + 1)]
    assert settled == sorted(settled) and settled[-1] <= len(rest)


def test_clients_at_once_each_get_their_own_reply_and_without_a_seed_another(url, chat_model):
    estimator, options = Estimator.load(chat_model), {"temperature": 2.0, "top_k": 20}
    asked = [{"prompt": "u:" * n, "seed": n, "max_tokens": 3 * n, **options} for n in range(1, 9)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda body: answer(url, TEXT, body)[1]["choices"][0]["text"], asked))
    for body, reply in zip(asked, replies, strict=True):
        (alone,) = estimator.predict(
            body["prompt"], seed=body["seed"], max_new_tokens=body["max_tokens"], **options
        )
        assert reply == alone["text"]
    assert (
        len({answer(url, TEXT, {"prompt": "a", "temperature": 50})[1]["choices"][0]["text"] for _ in "abc"})
        > 1
    )


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (TEXT, {"prompt": "a", "presence_penalty": 0.5}, 400, "presence_penalty: can only be 0"),
        (TEXT, {"prompt": "a", "temprature": 1}, 400, 'Did you mean "temperature"'),
        (TEXT, {"prompt": "a", "max_tokens": -1}, 400, "max_tokens: must be at least 0"),
        (TEXT, {"prompt": "a", "n": 129}, 400, "128 choices"),
        (TEXT, {"prompt": "a", "stop": ["x"] * 17}, 400, "stop: takes up to 16"),
        (TEXT, {"prompt": "a", "logprobs": 21}, 400, "from 0 to 20"),
        (TEXT, {"prompt": "a", "logprobs": 1, "echo": True}, 400, "echo"),
        (TEXT, {"prompt": "a", "stream": "yes"}, 400, "stream"),
        (TEXT, {"prompt": "a", "model": "gpt-4"}, 404, "has only"),
        (TEXT, {"prompt": [999]}, 400, "999 is not a token"),
        (TEXT, {"prompt": {"a": 1}}, 400, "must be a string"),
        (TEXT, {"prompt": "a" * 2040, "stream": True}, 400, "has 2,040, and max_tokens asks for 16"),
        (TEXT, {}, 400, "prompt: is required"),
        (TEXT, b"[1]", 400, "JSON object"),
        (TEXT, b'{"prompt": "\xff"}', 400, "UTF-8"),
        pytest.param(TEXT, b'{"prompt": ' + b"[" * 9999, 400, "JSON object", id="deep"),
        (CHAT, {"messages": "hi"}, 400, "must be a list"),
        (CHAT, {"messages": [{"role": "king", "content": "a"}]}, 400, "the role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "not text"),
        (CHAT, {"messages": turns("a"), "tool_choice": "required"}, 400, "tool_choice"),
        (CHAT, {"messages": turns("a"), "response_format": {"type": "json_object"}}, 400, "response_format"),
        (CHAT, {"messages": turns("a"), "top_logprobs": 2}, 400, "with logprobs true"),
        (CHAT, None, 405, "POST /v1/chat"),
        ("/v1/embeddings", {}, 404, "POST /v1/chat"),
    ],
)
def test_errors_have_openais_shape_and_name_the_cause(url, path, body, status, message):
    found, reply = answer(url, path, body)
    assert reply["error"].keys() == {"message", "type", "param", "code"}
    assert found == status and message in reply["error"]["message"]


def test_a_body_that_is_too_large_is_refused_unread(url):
    assert answer(url, TEXT, b"", **{"Content-Length": str(1 << 40)})[0] == 413
    assert answer(url, TEXT, iter([b" " * (1 << 16)] * 17))[0] == 413


@pytest.mark.parametrize("streams", [True, False])
def test_a_full_queue_refuses_and_clients_that_leave_free_their_rows(url, streams):
    def status():
        """It takes room for 128 choices, of the 258 that there are, before its id is found to be wrong."""
        return answer(url, TEXT, {"prompt": [999], "n": 128})[0]

    with contextlib.ExitStack() as leaving:
        while (found := status()) == 400:
            leaving.callback(sent(url, TEXT, ENDLESS | {"n": 128, "stream": streams}).close)
    assert found == 429
    while status() == 429:
        pass
    assert answer(url, TEXT, {"prompt": "a"})[0] == 200  # It would otherwise wait for 500,000 tokens.


def test_on_loopback_other_hosts_and_origins_are_refused(url):
    port = url.rpartition(":")[2]
    for headers in {"Host": f"example.com:{port}"}, {"Origin": "http://example.com"}, {"Origin": "null"}:
        assert (
            answer(url, "/v1/models", **headers)[0] == answer(url, TEXT, {"prompt": "a"}, **headers)[0] == 403
        )
    assert answer(url, "/v1/models", Host=f"localhost:{port}", Origin=f"http://localhost:{port}")[0] == 200


def test_a_key_is_asked_for_and_sigterm_finishes_what_is_running(start, chat_model):
    with start(GPT_MESH_API_KEY="secret") as (server, url):
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{url}/v1", api_key="guess").models.list()
        assert answer(url, TEXT, {"prompt": "a"})[0] == 401
        response = sent(
            url, TEXT, ENDLESS | {"max_tokens": 400, "stream": True}, Authorization="Bearer secret"
        ).getresponse()
        server.send_signal(signal.SIGTERM)
        *events, done = (line.removeprefix("data: ") for line in response.read().decode().split("\n\n")[:-1])
        assert done == "[DONE]" and sum(len(json.loads(x)["choices"][0]["text"]) for x in events) == 400
        assert server.wait(60) == 0


def test_mistakes_are_refused_before_anything_listens(capsys, chat_model, monkeypatch):
    monkeypatch.delenv("GPT_MESH_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = command(capsys, "serve", chat_model, "--port", taken.getsockname()[1])
    assert status == 2 and "Choose another --port" in errors
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It would have listened."))
    status, _, errors = command(capsys, "serve", chat_model, "--host", "0.0.0.0")
    assert status == 2 and "GPT_MESH_API_KEY" in errors


def test_a_step_that_fails_is_a_500_and_the_next_request_is_answered(chat_model, monkeypatch):
    api, step = app.Api(Estimator.load(chat_model).model, "m"), Worker._step
    with TestClient(api.application()) as client:
        monkeypatch.setattr(Worker, "_step", lambda self: 1 / 0)
        assert client.post(TEXT, json={"prompt": "a"}).json()["error"]["type"] == "server_error"
        monkeypatch.setattr(Worker, "_step", step)
        assert client.post(TEXT, json={"prompt": "a", "echo": True}).json()["choices"][0]["text"][0] == "a"
    api.worker.close()
