"""The routes, and a request's way from its body to its reply."""

import asyncio
import base64
import contextlib
import dataclasses
import hashlib
import importlib.resources
import re
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from gpt_mesh.errors import InputError
from gpt_mesh.loaded import Model
from gpt_mesh.sampling.options import SamplingOptions
from gpt_mesh.serving import replies
from gpt_mesh.serving.errors import ApiError
from gpt_mesh.serving.replies import Choice, Json
from gpt_mesh.serving.requests import Asked, asked_in
from gpt_mesh.serving.worker import Worker

MOST_WAITING = 256  # Choices beyond those that are being drawn.
BODY_BYTES, BODY_BYTES_PER_TOKEN = 1 << 20, 16
_BODY_SECONDS = 60


class Api:
    """As an ASGI application, it answers completions of both kinds."""

    def __init__(self, model: Model, name: str) -> None:
        self._model, self._name, self._created = model, name, int(time.time())
        self._conventions = model.inputs.data.tokenizer.conventions
        self._room = model.config.run.predict_batch_size + MOST_WAITING
        self._encoding = ThreadPoolExecutor(1, "encode")  # A template runs in one sandbox.
        self.worker = Worker(model.engine)

    def application(self) -> Starlette:
        page = importlib.resources.files("gpt_mesh.serving").joinpath("chat.html").read_text("utf-8")
        headers = {"Content-Security-Policy": _policy(page), "X-Content-Type-Options": "nosniff"}
        routes = [
            Route("/", HTMLResponse(page, headers=headers), methods=["GET"]),
            Route("/v1/models", JSONResponse({"object": "list", "data": [self._card()]}), methods=["GET"]),
            Route("/v1/models/{name:path}", self._named_card),
            Route("/v1/completions", self, methods=["POST"]),
            Route("/v1/chat/completions", self, methods=["POST"]),
        ]
        return Starlette(
            routes=routes, exception_handlers=dict.fromkeys([ApiError, HTTPException, 500], _refusal)
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(ClientDisconnect), contextlib.ExitStack() as held:
            held.enter_context(self._reserved(1))
            asked = asked_in(await self._body(Request(scope, receive)), "/chat/" in scope["path"])
            self._check_name(asked.model)
            held.enter_context(self._reserved(asked.choices - 1))
            loop, news = asyncio.get_running_loop(), asyncio.Queue[Json | Exception]()
            choices = await loop.run_in_executor(self._encoding, self._choices, asked)
            held.callback(_cancel, choices)
            # With the body read, the only message that can come is that the client has left.
            left = asyncio.ensure_future(receive())
            left.add_done_callback(lambda _: news.put_nowait(ClientDisconnect()))
            held.callback(left.cancel)
            self.worker.submit(choices, lambda one: loop.call_soon_threadsafe(news.put_nowait, one))
            envelope, entries = replies.envelope(asked, self._name), _entries(news, len(choices))
            if asked.streams:
                events = _events(envelope, entries, choices, asked)
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                await StreamingResponse(events, 200, headers, "text/event-stream").stream_response(send)
                return
            done = sorted([entry async for entry in entries], key=lambda entry: entry["index"])
            body = msgspec.json.encode(envelope | {"choices": done, "usage": replies.usage(choices)})
            await Response(body, media_type="application/json")(scope, receive, send)

    def _choices(self, asked: Asked) -> list[Choice]:
        samples, context = [], self._model.placed.context
        key, suggested = "messages" if asked.is_chat else "prompt", self._conventions.generation_config
        try:
            options = SamplingOptions.of(asked.options, suggested)
            for prompt in map(self._model.continuations.prompts.of, asked.prompts):
                room, wanted = context - len(prompt.ids), asked.options.get("max_new_tokens")
                if room < (1 if wanted is None else wanted):
                    asks = "" if wanted is None else f", and max_tokens asks for {wanted:,} more"
                    problem = (
                        f"The context holds {context:,} tokens. The prompt has {len(prompt.ids):,}{asks}."
                    )
                    raise ApiError(400, f"{problem} Use fewer.", key, "context_length_exceeded")
                is_limited = wanted is not None or suggested.get("max_new_tokens") is not None
                most = min(room, options.max_new_tokens) if is_limited else room
                samples += self._model.samples_of(prompt, dataclasses.replace(options, max_new_tokens=most))
        except InputError as error:
            raise ApiError(400, str(error), key) from None
        for sample in samples:
            sample.alternatives, sample.is_kept = asked.alternatives, asked.is_chat and len(samples) == 1
        return [Choice(index, sample, asked) for index, sample in enumerate(samples)]

    async def _body(self, request: Request) -> bytes:
        most = BODY_BYTES + BODY_BYTES_PER_TOKEN * self._model.placed.context

        async def read() -> bytes:
            body, stated = bytearray(), int(request.headers.get("content-length", 0))
            if stated <= most:
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > most:
                        break
            if max(stated, len(body)) > most:
                raise ApiError(
                    413, f"A request may have {most:,} bytes. Send less.", code="request_too_large"
                )
            return bytes(body)

        try:
            return await asyncio.wait_for(read(), _BODY_SECONDS)
        except asyncio.TimeoutError:
            raise ApiError(408, f"The request did not arrive within {_BODY_SECONDS} seconds.") from None

    @contextlib.contextmanager
    def _reserved(self, count: int) -> Iterator[None]:
        if count > self._room:
            raise ApiError(429, "The server's queue is full. Try again soon.", code="queue_full")
        self._room -= count
        try:
            yield
        finally:
            self._room += count

    def _card(self) -> Json:
        own = {"context_length": self._model.placed.context, "chat": bool(self._conventions.chat_template)}
        return {"id": self._name, "object": "model", "created": self._created, "owned_by": "gpt-mesh", **own}

    async def _named_card(self, request: Request) -> Response:
        self._check_name(request.path_params["name"])
        return JSONResponse(self._card())

    def _check_name(self, name: str | None) -> None:
        if name and name.rstrip("/") != self._name:
            problem = f'model: this server has only "{self._name}", not "{name:.80}".'
            raise ApiError(404, problem, "model", "model_not_found")


async def _entries(news: "asyncio.Queue[Json | Exception]", count: int) -> AsyncIterator[Json]:
    while count:
        if isinstance(entry := await news.get(), Exception):
            raise entry
        count -= entry["finish_reason"] is not None
        yield entry


async def _events(
    envelope: Json, entries: AsyncIterator[Json], choices: list[Choice], asked: Asked
) -> AsyncIterator[bytes]:
    def event(value: Any) -> bytes:
        return b"data: " + msgspec.json.encode(value) + b"\n\n"

    envelope = envelope | ({"usage": None} if asked.streams_usage else {})
    for choice in choices if asked.is_chat else ():
        yield event(envelope | {"choices": [replies.opening(choice)]})
    try:
        async for entry in entries:
            yield event(envelope | {"choices": [entry]})
    except ApiError as error:
        yield event(error.body)
        return
    if asked.streams_usage:
        yield event(envelope | {"choices": [], "usage": replies.usage(choices)})
    yield b"data: [DONE]\n\n"


def _cancel(choices: list[Choice]) -> None:
    for choice in choices:
        choice.sample.is_cancelled = True


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "GET /v1/models, POST /v1/completions and POST /v1/chat/completions"
        error = ApiError(error.status_code, f"{error.detail}. This server has {routes}.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The request failed. See the server's output.")
    return error.response()


def _policy(page: str) -> str:
    """The browser runs the page's own script and style and no other, and talks to this server alone."""

    def allowed(tag: str) -> str:
        (content,) = re.findall(f"(?s)<{tag}>(.*?)</{tag}>", page)
        return f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"

    rest = "connect-src 'self'; img-src data:; form-action 'none'; base-uri 'none'; frame-ancestors 'none'"
    return f"default-src 'none'; {allowed('script')}; {allowed('style')}; {rest}"
