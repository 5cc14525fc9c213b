"""`chat` at a terminal."""

import os
import pty
import re
import select
import sys
from contextlib import suppress

import twinmac

SLOWLY = """
import sys, time
from twinmac.cli import main
from twinmac.runtime.model import Model
from twinmac.runtime.runner import DeviceRunner

def generate(self, prompt, *rest, real=Model.generate, **options):
    print("PROMPT", ascii(self.text.decode(prompt)), flush=True)
    return real(self, prompt, *rest, **options | {"logit_bias": {%d: 100}})

def finish(self, real=DeviceRunner.finish):
    time.sleep(0.02)
    return real(self)

Model.generate, DeviceRunner.finish = generate, finish
main(sys.argv[1:])
"""


def test_a_paste_is_one_message_and_ctrl_c_keeps_the_conversation(converted):
    (tilde,) = twinmac.load(converted).text.encode("~", special_tokens=False)
    arguments = ["-c", SLOWLY % tilde, "chat", str(converted), "--no-speculation"]
    child, terminal = pty.fork()
    if not child:
        settings = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "NO_COLOR": ""}
        os.execve(sys.executable, [sys.executable, *arguments], os.environ | settings)

    def after(keys, pattern):
        os.write(terminal, keys)
        seen = ""
        while not (found := re.search(pattern, seen, re.S)):
            assert select.select([terminal], [], [], 120)[0], seen
            seen += os.read(terminal, 65536).decode(errors="replace")
        return found

    ready = r"\x1b\[\?2004h"  # The editor has asked for pastes to be marked.
    try:
        after(b"", ready)
        after(b"half a thought\x03", ready)
        prompt = after(b"\x1b[200~one\ntwo\x1b[201~\r", r"PROMPT (.*?)\r.*~~")[1]
        assert prompt == ascii("user\none\ntwoassistant\n")
        assert after(b"\x03", rf"\x1b\[2m(\d+ \+ \d+ tokens[^\n]*)\x1b\[0m.*{ready}")
        after(b"/system Be brief\r", ready)
        prompt = after(b"three\r", r"PROMPT (.*?)\r.*~~")[1]
        assert re.fullmatch(
            r"'system\\nBe briefuser\\none\\ntwoassistant\\n~+user\\nthree.*", prompt
        )
        after(b"\x03", ready)
        after(b"/help\r", rf"Forget the conversation.*{ready}")
        after(b"/clear\r", ready)
        assert "one" not in after(b"four\r", r"PROMPT (.*?)\r.*~~")[1]
        after(b"\x03", ready)
        os.write(terminal, b"/exit\r")
        with suppress(OSError):
            while os.read(terminal, 65536):
                pass
    finally:
        os.close(terminal)
    assert os.waitpid(child, 0)[1] == 0
