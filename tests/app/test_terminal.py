import json
import os
import pty
import re
import subprocess
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from app import ir_diff
from tests.support.models import Net
from tests.support.servers import LOWERDECK, lowerdeck


def test_300_nodes_with_one_cause_are_one_entry(tmp_path):
    net = Net()
    x = net.input("x", [4])
    model = net.save(tmp_path / "m.onnx", *(net.Multinomial(x, name=f"n{n}") for n in range(300)))
    done = lowerdeck("convert", model, "--target", "tosa", "--out", tmp_path, "--json")
    (entry,) = [line for line in done.stderr.splitlines() if line.startswith("error")]
    assert '300 × Multinomial ("n0", "n1", "n2" and 297 more)' in entry and "\x1b" not in done.stderr
    assert (done.returncode, len(json.loads(done.stdout)["diagnostics"])) == (1, 300)


def test_a_terminal_gets_bars_and_a_table(server, example, tmp_path):
    ours, theirs = pty.openpty()
    command = [LOWERDECK, "convert", example, "--target", "tosa", "--out", "out", "--server", server.url, "--no-cache"]
    environment, shown = os.environ | {"TERM": "xterm", "COLUMNS": "120"}, b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, cwd=tmp_path, env=environment) as client:
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode())
    assert client.returncode == 0 and "Uploading" in text and "━" in text
    assert "verification passed" in text and re.search(r"kB +out/model\.tosa\b", text)


lines = st.lists(st.sampled_from("abcde"), max_size=30)


@given(lines, lines)
def test_a_diff_turns_one_text_into_the_other(monkeypatch, old, new):
    monkeypatch.setattr(ir_diff, "_WINDOW", 6)
    patched = list(old)
    for hunk in reversed(ir_diff.ir_diff("\n".join(old), "\n".join(new)).split("@@ -")[1:]):
        start, count = map(int, re.match(r"(\d+),(\d+)", hunk).groups())
        patched[start - 1 : start - 1 + count] = [line[1:] for line in hunk.splitlines() if line[0] == "+"]
    assert patched == new


def test_new_numbers_alone_are_no_change():
    assert ir_diff.ir_diff("%0 = a()\n%1 = b(%0)", "%0 = c()\n%1 = a()\n%2 = b(%1)") == "@@ -1,0 +1,1 @@\n+%0 = c()\n"
