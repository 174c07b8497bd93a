"""A cached build of the kernels is used only for the same sources, flags and processor."""

import os
import sys
from pathlib import Path

import pytest

from stepfuse.runtime.backends.cpu import compiler

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="for Linux CPUs")


def test_any_change_needs_another_build(tmp_path, monkeypatch):
    files = {"sgemm.c": '#include "one.h"\nint one(void) { return ONE; }', "one.h": "#define ONE 1"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(compiler, "_SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiler.load("", os.RTLD_LOCAL)
    monkeypatch.setenv("CC", "absent")

    def assert_not_cached():
        with pytest.raises(compiler.CompilerError):
            compiler.load("", os.RTLD_LOCAL)

    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
        assert_not_cached()
        (tmp_path / name).write_text(text)
    for change in [
        (compiler, "_FLAGS", "-O1 -shared"),
        (compiler.platform, "machine", lambda: "another"),
        (Path, "read_text", lambda _: "flags: those of another processor"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            assert_not_cached()
    assert compiler.load("", os.RTLD_LOCAL).one() == 1
