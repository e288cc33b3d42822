"""The docs say what the code does."""

import re
import subprocess
from pathlib import Path

from converters.diagnostics import Code
from converters.targets import TARGETS
from tests.support.servers import LOWERDECK
from workers.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


def test_the_readmes_commands_work(server, tmp_path):
    _, *blocks = re.findall(r"```sh\n(.*?)```", PAGES[ROOT / "README.md"], re.DOTALL)
    script = "".join(blocks).replace("http://127.0.0.1:8000", server.url).replace(".venv/bin/lowerdeck", str(LOWERDECK))
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, check=True)
    assert (tmp_path / "model.tosa").read_bytes()[4:8] == b"TOSA"
    assert (tmp_path / "out/model.stablehlo.mlirbc").exists()


def test_every_code_option_and_setting_is_documented():
    names = [*Code, *(f"LOWERDECK_{name.upper()}" for name in Settings.model_fields)]
    names += [name for target in TARGETS.values() for name in (*target.options.model_fields, *target.artifacts)]
    text = "".join(PAGES.values())
    assert [name for name in names if f"`{name}`" not in text] == []


def test_links_lead_somewhere():
    links = [path.parent / link for path, text in PAGES.items() for link in re.findall(r"\]\(([\w./]+)[#)]", text)]
    assert links and [link for link in links if not link.exists()] == []
