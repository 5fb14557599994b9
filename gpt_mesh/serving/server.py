"""Running the application until a signal comes."""

import signal
import socket

import uvicorn

from gpt_mesh.loaded import Model
from gpt_mesh.sampling.options import SamplingOptions
from gpt_mesh.serving.app import Api
from gpt_mesh.serving.guard import Guard


def serve(model: Model, name: str, listener: socket.socket, is_loopback: bool, key: str | None) -> None:
    # A model that does not run fails here, and the first request does not wait for all of the tracing.
    model.sample([""], SamplingOptions(max_new_tokens=1))
    api = Api(model, name)
    application = Guard(api.application(), is_loopback, key)
    options = uvicorn.Config(application, log_level="warning", lifespan="off", ws="none", proxy_headers=False)
    server, (host, port, *_) = uvicorn.Server(options), listener.getsockname()
    # uvicorn finishes what is running, and then passes the signal on to this handler.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    print(f"Serving {name} at {url} (the chat page) and {url}/v1 (OpenAI's protocol)", flush=True)
    try:
        server.run([listener])
    finally:
        api.worker.close()
