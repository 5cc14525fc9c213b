import time
from contextlib import contextmanager
from threading import Thread

import openai
import pytest

import twinmac
from tests.small_model import checkpoint, converted, own_cache  # noqa: F401
from twinmac.runtime.stream import Stream
from twinmac.server.serve import application, bind, new_server


class Served:
    """A real server on loopback, and the model behind it."""

    def __init__(self, model, port, key):
        self.model, self.port, self.name = model, port, model.source.name
        self.url = f"http://127.0.0.1:{port}"
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, http_client=direct
        )

    def chat(self, content="Hi", **options):
        options = {"messages": [{"role": "user", "content": content}], "max_tokens": 12} | options
        return self.client.chat.completions.create(model=self.name, **options)

    def complete(self, prompt="Hi", **options):
        return self.client.completions.create(model=self.name, prompt=prompt, **options)

    def wait_until(self, holds):
        """The limit only keeps a failure from hanging."""
        deadline = time.monotonic() + 120
        while not holds():
            assert time.monotonic() < deadline
            time.sleep(0.005)

    def wait_until_idle(self):
        scheduler = self.model.scheduler
        self.wait_until(lambda: not scheduler.has_work())
        assert scheduler.planner.pool.free == self.model.pages


@contextmanager
def serving(path, key=None, **options):
    with twinmac.load(path, **options) as model, bind("127.0.0.1", 0, key) as listener:
        server = new_server(application(model, (), key, is_local=True))
        listener.listen()
        served = Served(model, listener.getsockname()[1], key)
        thread = Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield served
        finally:
            served.client.close()
            server.should_exit = True
            thread.join(120)
            assert not thread.is_alive()


@pytest.fixture(scope="module")
def served(converted):  # noqa: F811
    with serving(converted, context=512, streams=16) as it:
        yield it


@pytest.fixture
def serve():
    return serving


@pytest.fixture
def script(served, monkeypatch):
    """Make the model say a text, and then stop."""

    accept = Stream.accept

    def say(text, speaker=served):
        tokens = [*speaker.model.text.encode(text, special_tokens=False), 1]

        def scripted(self, _, *rest):
            return accept(self, [tokens[len(self.text) - self.prompt_length]], *rest)

        monkeypatch.setattr(Stream, "accept", scripted)

    return say
