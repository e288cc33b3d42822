"""zig's runtime takes many seconds to build, so its cache must outlast a job even with a read-only home folder."""

import os
import subprocess
import sys
import tempfile

import pytest

from converters.engines.caches import cache_folder
from tests.support.servers import LOWERDECK, Server


@pytest.fixture
def read_only_home(tmp_path, monkeypatch):
    """Returns a command prefix under which the home folder, with the caches that it already has, is read-only."""
    for cache in ("zig", "lowerdeck/anyone"):
        (tmp_path / "home/.cache" / cache).mkdir(parents=True)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return ["unshare", "-rm", "sh", "-ec", 'mount --bind -o ro "$HOME" "$HOME"; exec "$@"', "sh"]


def assert_builds_once(convert, folder):
    def built():
        return {path: path.stat().st_mtime_ns for path in folder.glob("lowerdeck-cache-*/**/compiler_rt.o")}

    convert()
    first = built()
    convert()
    assert built() == first != {}


def test_the_cache_is_among_the_temporary_files_only_if_it_must_be(tmp_path, read_only_home):
    command = [sys.executable, "-c", "from converters.engines.caches import cache_folder; print(cache_folder('zig'))"]
    found = [subprocess.check_output([*prefix, *command], text=True).strip() for prefix in ([], read_only_home)]
    assert found == [f"{tmp_path}/home/.cache/zig", f"{tmp_path}/lowerdeck-cache-0/zig"]  # unshare makes us user 0.


@pytest.mark.extended
def test_the_command_line_keeps_zigs_cache(tmp_path, example, read_only_home):
    command = [*read_only_home, LOWERDECK, "convert", example, "--target", "hexagon", "--out", tmp_path / "out"]
    assert_builds_once(lambda: subprocess.run(command, check=True), tmp_path)


@pytest.mark.extended
def test_a_worker_keeps_zigs_cache(tmp_path, example, read_only_home):
    with Server(tmp_path / "data", prefix=read_only_home, targets="hexagon") as server:
        assert_builds_once(lambda: server.assert_whole(server.convert(example, "hexagon")), tmp_path / "data/tmp")


def test_a_temporary_cache_that_others_could_write_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    root = cache_folder("zig").parent
    assert root.parent == tmp_path
    root.chmod(0o777)
    assert cache_folder("zig") is None
    root.chmod(0o700)
    root.symlink_to(root.rename(tmp_path / "elsewhere"))
    assert cache_folder("zig") is None
