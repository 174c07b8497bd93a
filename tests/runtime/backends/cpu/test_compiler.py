"""The cache of compiled kernels."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from stepfuse.runtime.backends.cpu import compiler

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="for Linux CPUs")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The source is one function, which returns the number that it was built with."""
    (tmp_path / "sgemm.c").write_text("int number(void) { return NUMBER; }")
    monkeypatch.setattr(compiler, "_SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "stepfuse"


def built(number):
    return compiler.load(f"-DNUMBER={number}", os.RTLD_LOCAL).number()


def test_a_second_start_needs_no_compiler(cache, monkeypatch):
    assert built(1) == 1
    monkeypatch.setenv("CC", "absent")
    assert built(1) == 1
    with pytest.raises(compiler.CompilerError, match="install gcc"):
        built(2)


def test_it_keeps_the_builds_that_were_used_last_and_nothing_abandoned(cache, monkeypatch):
    monkeypatch.setattr(compiler, "KEPT_BUILDS", 2)
    built(1)
    (first,) = cache.iterdir()
    (cache / "sgemm-killed").mkdir()
    (cache / "other").touch()
    built(2)
    for age, entry in enumerate(sorted(cache.iterdir(), key=lambda entry: entry != first)):
        os.utime(entry, (age, age))
    built(1)
    built(3)
    left = {entry.name for entry in cache.iterdir()}
    assert len(left) == 3
    assert {first.name, "other"} <= left


def test_starts_at_the_same_time_share_one_build(cache):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(built, [5] * 4)) == [5] * 4
    assert len(list(cache.iterdir())) == 1


def test_a_damaged_build_is_replaced(cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_open", lambda file, _: file.read_bytes())
        compiler.load("-DNUMBER=6")
    (file,) = cache.iterdir()
    file.write_bytes(b"")
    assert built(6) == 6
    assert file.stat().st_size


def test_it_may_be_deleted_in_the_middle_of_a_build(cache, monkeypatch):
    run = compiler.subprocess.run

    def deleting(*given, **options):
        shutil.rmtree(cache, ignore_errors=True)
        return run(*given, **options)

    monkeypatch.setattr(compiler.subprocess, "run", deleting)
    assert built(7) == 7
