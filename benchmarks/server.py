"""The server beside the Python API, what a schema costs, and a crowd.

    python benchmarks/server.py MODEL

Sixteen clients stream a chat answer each, and Python asks for the same answers; they take turns.
The schema is timed in Python, for one answer and for sixteen, beside free answers of the same
lengths. Then 200 clients come at once, ten times over. A tenth leave after their first token, and
each other answer must equal its solo run.
"""

import argparse
import asyncio
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryFile
from typing import Any

import twinmac
from twinmac.runtime.model import Model

STREAMS, CROWD = 16, 200
SCHEMA = {
    "type": "object",
    "properties": {"topic": {"type": "string", "maxLength": 40}, "answer": {"type": "string"}},
    "required": ["topic", "answer"],
    "additionalProperties": False,
}
QUESTIONS = json.loads((Path(__file__).with_name("texts") / "questions.json").read_bytes())[
    "held out"
]


async def ask(port: int, question: str, leaves: bool = False, **fields: Any) -> str | None:
    """With a bare socket, so that the clients take little of the machine."""
    fields |= {"messages": [{"role": "user", "content": question}], "stream": True}
    body, text = json.dumps(fields).encode(), ""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    writer.write(head % len(body) + body)
    try:
        while (line := await reader.readuntil()) != b"data: [DONE]\n":
            if line.startswith(b"data: "):
                text += json.loads(line[6:])["choices"][0]["delta"].get("content", "")
                if leaves:
                    return None
        return text
    finally:
        writer.close()


def together(*clients: Any) -> list[Any]:
    async def gather() -> list[Any]:
        return await asyncio.gather(*clients)

    return asyncio.run(gather())


def compare(model: Model, port: int, new_tokens: int) -> None:
    seconds = []
    for turn in range(4):
        questions, start = QUESTIONS[turn * STREAMS :][:STREAMS], time.perf_counter()
        answers = [model.generate(it, new_tokens) for it in questions]
        texts, middle = [it.finish().text for it in answers], time.perf_counter()
        if together(*(ask(port, it, max_tokens=new_tokens) for it in questions)) != texts:
            raise SystemExit("the server's answers differ from Python's")
        tokens = sum(len(it.token_ids) for it in answers)
        seconds.append(((middle - start) / tokens, (time.perf_counter() - middle) / tokens))
    python, server = (1 / median(it) for it in zip(*seconds[1:], strict=True))
    print(f"tokens/s: Python {python:.0f}, the server {server:.0f}, which is {server / python:.0%}")


def price_schema(model: Model, count: int, new_tokens: int) -> None:
    def timed(questions: list[str], lengths: list[int], **options: Any) -> tuple[float, list[int]]:
        model.scheduler.forget()
        start, pairs = time.perf_counter(), zip(questions, lengths, strict=True)
        answers = [model.generate(*it, speculation=False, **options) for it in pairs]
        lengths = [len(it.finish().token_ids) for it in answers]
        return time.perf_counter() - start, lengths

    ratios = []
    for turn in range(4):
        questions = QUESTIONS[turn * count :][:count]
        bound, lengths = timed(questions, [new_tokens] * count, json_schema=SCHEMA)
        ratios.append(bound / timed(questions, lengths, ignore_eos=True)[0])
    print(f"a schema, {count} at once: {median(ratios[1:]):.2f} of the time without")


def crowd(model: Model, port: int, process: int, rounds: int) -> None:
    jobs = [
        (QUESTIONS[it % len(QUESTIONS)], {"max_tokens": 4 + it % 9, "temperature": 0.7, "seed": it})
        for it in range(CROWD)
    ]
    alone = [model.generate(question, **fields).finish().text for question, fields in jobs]
    for number in range(rounds):
        leaves = [it % 10 == number % 10 for it in range(CROWD)]
        texts = together(*(ask(port, q, it, **f) for (q, f), it in zip(jobs, leaves, strict=True)))
        if texts != [None if left else it for it, left in zip(alone, leaves, strict=True)]:
            raise SystemExit("an answer differs from its solo run")
        pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
        print(f"round {number + 1}: all equal, {pages * 4096 / 1e6:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="The server beside the Python API.")
    parser.add_argument("model")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=10, help="of the crowd")
    options = parser.parse_args()
    command = [sys.executable, "-m", "twinmac.cli", "serve", options.model, "--port", "0"]
    with (
        twinmac.load(options.model, streams=STREAMS) as model,
        TemporaryFile("w+") as log,
        subprocess.Popen(command, stderr=log) as server,
    ):
        try:
            while not (found := re.search(r":(\d+)/v1", os.pread(log.fileno(), 9999, 0).decode())):
                if server.poll() is not None:
                    raise SystemExit("the server did not start")
                time.sleep(0.1)
            compare(model, int(found[1]), options.new_tokens)
            for count in (1, STREAMS):
                price_schema(model, count, options.new_tokens)
            crowd(model, int(found[1]), server.pid, options.rounds)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
