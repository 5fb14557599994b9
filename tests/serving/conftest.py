import contextlib
import os
import re
import signal

import pytest
from support import process, text_config
from vocabularies import turns, write_records

from gpt_mesh import Estimator

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
ANSWERS = {
    "hi": "Héllo 🙂 there.",
    "html": "<img src=x onerror=alert(1)><b>",
    "time": '<tool_call>{"name":"now"}</tool_call>',
}


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A run's folder. It has learned `ANSWERS`, and goes on without end after "la"."""
    folder = tmp_path_factory.mktemp("served")
    (folder / "chat.jinja").write_text(TEMPLATE)
    tools = [{"type": "function", "function": {"name": "now"}}]
    records = [{"messages": turns(*pair), "tools": tools * (pair[0] == "time")} for pair in ANSWERS.items()]
    records.append({"messages": turns("la", "la" * 28)})
    keys = {"architecture": "llama", "n_ctx": 64, "n_positions": 2048, "predict_n_ctx": 2048, "eval_steps": 0}
    keys |= {"datasets": write_records(folder / "chats.jsonl", records), "train_steps": 150}
    config = text_config(folder / "run", chat_template=str(folder / "chat.jinja"), **keys)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPT_MESH_CACHE", str(folder / "cache"))
        Estimator(config).train()
    return str(folder / "run")


@pytest.fixture(scope="session")
def start(chat_model):
    @contextlib.contextmanager
    def started(*arguments, **variables):
        server = process("serve", chat_model, "--port", 0, *arguments, env=os.environ | variables)
        try:
            line = server.stdout.readline()
            assert line, server.stderr.read()
            yield server, re.search(r"http://\S+", line)[0]
        finally:
            server.send_signal(signal.SIGTERM)
            try:
                errors = server.communicate(timeout=60)[1]
            finally:
                server.kill()
        assert server.returncode == 0 and "Traceback" not in errors, errors

    return started


@pytest.fixture(scope="session")
def url(start):
    with start("predict_batch_size=2") as (_, url):
        yield url
