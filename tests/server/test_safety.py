"""Strangers, limits, clients that leave, faults and signals."""

import asyncio
import http.client
import json
import re
import signal
import socket
import subprocess
import sys
from threading import Event

import openai
import pytest

from twinmac import TwinmacError
from twinmac.server import engine, exchange
from twinmac.server.serve import bind
from twinmac.spec.program import DeviceFaultError, Fault

LONG = {"prompt": "Hi", "max_tokens": 500, "ignore_eos": True, "stream": True}


def ask(port, path="/v1/models", body=None, **headers):
    """The connection, and its response."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request(
        "POST" if data else "GET", path, data, {k.replace("_", "-"): v for k, v in headers.items()}
    )
    return connection, connection.getresponse()


def status(*arguments, **headers):
    connection, response = ask(*arguments, **headers)
    text = response.read()
    connection.close()
    assert response.status == 200 or json.loads(text)["error"]["message"]
    return response.status


@pytest.fixture
def gate(served, monkeypatch):
    """After two passes, the rest wait until it is set."""
    runner, is_open, passes = served.model.device_runner, Event(), []
    finish = runner.finish

    def waiting():
        passes.append(1)
        is_open.wait(120 if len(passes) > 2 else 0)
        return finish()

    served.model.scheduler.forget()
    monkeypatch.setattr(runner, "finish", waiting)
    yield is_open
    is_open.set()


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]"}, 200),
        ({"Host": "localhost", "Origin": "http://localhost"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_only_local_names_and_its_own_origin_are_answered(served, headers, expected):
    assert status(served.port, **headers) == expected


def test_a_key_guards_all_but_health(serve, converted):
    with serve(converted, key="secret") as served:
        assert served.client.models.list().data
        assert [status(served.port, it) for it in ("/v1/models", "/metrics", "/health")] == [
            401,
            401,
            200,
        ]
        assert status(served.port, Authorization="Bearer secré") == 401


@pytest.mark.parametrize(
    ("host", "key"), [("0.0.0.0", None), ("", None), ("::", None), ("127.0.0.1", "")]
)
def test_any_other_address_needs_a_key(host, key):
    with pytest.raises(TwinmacError, match=r"--api-key|API key"):
        bind(host, 0, key)


def test_a_port_in_use_is_named(served):
    with pytest.raises(TwinmacError, match=f"port {served.port}: Address already in use"):
        bind("127.0.0.1", served.port, None)


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b"\xff", b"[" * 100_000, b'{"prompt": "a", "top_p": NaN}'], ids=range(5)
)
def test_a_body_that_is_no_request_gets_400(served, body):
    assert status(served.port, "/v1/completions", body) == 400


def test_a_long_body_is_refused_before_it_comes_and_a_slow_one_in_time(served, monkeypatch):
    assert status(served.port, "/v1/completions", b"{", Content_Length=str(5 << 20)) == 413
    monkeypatch.setattr(exchange, "PATIENCE_SECONDS", 0.05)
    assert status(served.port, "/v1/completions", b"{", Content_Length="9") == 408
    assert status(served.port, "/v2") == 404


def test_a_full_queue_gives_503_and_a_client_that_leaves_frees_its_place(served, gate, monkeypatch):
    monkeypatch.setattr(engine, "MAX_ANSWERS", 2)
    first, _ = ask(served.port, "/v1/completions", LONG | {"logit_bias": {"70": 99}})
    second = http.client.HTTPConnection("127.0.0.1", served.port)
    second.request("POST", "/v1/completions", json.dumps(LONG | {"stream": False}))
    planner = served.model.scheduler.planner
    served.wait_until(lambda: len(planner.streams) + len(planner.arrivals) == 2)
    assert status(served.port, "/v1/completions", LONG) == 503

    streams = [*planner.streams, *planner.arrivals]
    for connection in (first, second):
        connection.sock.shutdown(socket.SHUT_RDWR)
    served.wait_until(lambda: all(it.is_abandoned for it in streams))
    gate.set()
    served.wait_until_idle()
    assert max(len(it.text) for it in streams) < 100 and served.complete().choices


def test_a_client_that_stops_reading_is_dropped(serve, converted, monkeypatch, capsys):
    """And the server then ends, which it does only when it has no connection left."""
    monkeypatch.setattr(exchange, "PATIENCE_SECONDS", 0.5)
    body = json.dumps(LONG | {"n": 32, "logprobs": 20, "temperature": 1}).encode()
    with socket.socket() as client, serve(converted, streams=32) as served:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", served.port))
        head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        client.sendall(head % len(body) + body)
        served.wait_until(lambda: "499" in capsys.readouterr().err)
        served.wait_until_idle()


def test_after_a_fault_those_in_flight_get_an_error_and_the_next_works(served, gate, monkeypatch):
    def fault():
        raise DeviceFaultError(Fault.STALL, 7)

    expected = served.complete(max_tokens=1).choices[0].text
    served.wait_until_idle()
    stream = served.complete(max_tokens=400, stream=True, logit_bias={"70": 99})
    next(stream)
    with monkeypatch.context() as patch:
        patch.setattr(served.model.device_runner.device, "wait", fault)
        gate.set()
        with pytest.raises(openai.APIError, match="the device failed"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match="instruction 7"):
            served.complete()
    assert served.complete(max_tokens=1).choices[0].text == expected
    assert re.search(rb"twinmac_device_faults_total [1-9]", ask(served.port, "/metrics")[1].read())


def test_metrics_count_the_npus_cycles(served):
    def cycles():
        served.wait_until_idle()
        text = ask(served.port, "/metrics")[1].read().decode()
        return float(re.search(r'twinmac_npu_cycles_total{source="model"} (\S+)', text)[1])

    served.model.scheduler.forget()
    before, expected = cycles(), served.model.generate([9, 9, 9], 1).finish().prefill.cycles
    served.model.scheduler.forget()
    served.complete([9, 9, 9], max_tokens=1)
    assert cycles() - before == 2 * expected


def test_200_clients_each_get_their_own_answer_while_a_tenth_leave(served):
    def settings(number):
        return {"max_tokens": 20 + number % 30, "temperature": number % 2, "seed": number}

    async def client(api, number):
        prompt, text = f"Question {number}", ""
        async with await api.create(
            model=served.name, prompt=prompt, stream=True, **settings(number)
        ) as chunks:
            async for chunk in chunks:
                if number % 10 == 0:
                    return None
                text += chunk.choices[0].text
        return text

    async def all_clients():
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=f"{served.url}/v1", api_key="x", http_client=direct
        ) as api:
            return await asyncio.gather(*(client(api.completions, it) for it in range(200)))

    found = asyncio.run(all_clients())
    served.wait_until_idle()
    for number in (it for it in range(200) if it % 10):
        alone = served.model.generate(f"Question {number}", raw=True, **settings(number)).finish()
        assert found[number] == alone.text


def test_sigterm_lets_answers_finish_and_the_log_holds_no_prompt(converted):
    command = [sys.executable, "-m", "twinmac.cli", "serve", converted, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r"http://127.0.0.1:(\d+)/v1", server.stderr.readline())[1])
            assert (
                status(port, "/v1/completions?q=rosebud", {"prompt": "rosebud", "rosebud": 1})
                == 400
            )
            body = LONG | {"prompt": "rosebud", "n": 8, "stream_options": {"include_usage": True}}
            _, response = ask(port, "/v1/completions", body | {"model": converted.stem})
            server.send_signal(signal.SIGTERM)
            assert b'"completion_tokens": 4000' in response.read()
            log = server.stderr.read()
            assert server.wait() == 0 and "200: 7 + 4000 tokens" in log and "rosebud" not in log
        finally:
            server.kill()
