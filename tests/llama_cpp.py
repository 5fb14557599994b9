"""llama.cpp's server on a GGUF file, with no rounding in its cache."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request

import numpy as np
import pytest
import torch

_PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
SERVER, PERPLEXITY = (shutil.which(name, path=_PATH) for name in ("llama-server", "llama-perplexity"))
needed = pytest.mark.skipif(not (SERVER and PERPLEXITY), reason="llama.cpp is not installed; see .ci/run")
EXACT = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1"]


@contextlib.contextmanager
def serving(folder):
    """Yields a function that posts to it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode())
        with opener.open(request, timeout=120) as response:
            return json.load(response)

    flags = [
        "-m",
        f"{folder}/model.gguf",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "-np",
        "1",
        "--offline",
    ]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen([SERVER, *flags, *EXACT], stdout=log, stderr=log)
        try:
            while True:
                with contextlib.suppress(OSError):
                    post("tokenize", content="")
                    break
                assert server.poll() is None, log.seek(0) or log.read()[-2000:]
                time.sleep(0.05)
            yield post
        finally:
            server.kill()
            server.wait()


def assert_continues_alike(post, estimator, ids, count=12):
    """The same greedy ids, and after each of them the same log-probabilities, but for GELU's table of float16."""
    (ours,) = estimator.predict([ids], temperature=0, max_new_tokens=count)
    for at, wanted in enumerate(ours["ids"]):
        text = ids + ours["ids"][:at]
        # A token that is half a character would get no probabilities, so another is forced.
        asked = {
            "n_predict": 1,
            "temperature": 0,
            "n_probs": 3,
            "logit_bias": [[estimator.tokenizer.encode("a")[-1], 100]],
        }
        top = post("completion", prompt=text, **asked)["completion_probabilities"][0]["top_logprobs"]
        expected = torch.log_softmax(torch.tensor(estimator.logits([text])[0, -1]), -1)
        assert top[0]["id"] == wanted
        np.testing.assert_allclose([x["logprob"] for x in top], expected[[x["id"] for x in top]], atol=0.01)
    assert len(ours["ids"]) > 2


def perplexity(folder, path, context):
    flags = ["-m", f"{folder}/model.gguf", "-f", path, "-c", str(context), "--chunks", "8"]
    done = subprocess.run([PERPLEXITY, *flags], capture_output=True, text=True, errors="replace")
    return float((done.stdout + done.stderr).partition("PPL = ")[2].split()[0])
