"""What is passed to Triton, and what is said when it cannot build."""

import sysconfig
from subprocess import CalledProcessError
from types import SimpleNamespace

import pytest

from loopserve import ConfigError

launch = pytest.importorskip("loopserve.ops.triton.launch")


def fail(*_, **__):
    raise CalledProcessError(1, "cc")


def test_fusion_is_not_left_to_tritons_default():
    seen = {}
    launch.launch(SimpleNamespace(run=lambda **options: seen.update(options)), (1,))
    assert seen["enable_fp_fusion"] is True


@pytest.mark.parametrize(
    ("compiler", "headers", "message"), [(False, True, "C compiler"), (True, False, "headers"), (True, True, None)]
)
def test_a_missing_prerequisite_is_named(monkeypatch, tmp_path, compiler, headers, message):
    monkeypatch.setenv("CC", "sh" if compiler else "no-such-compiler")
    monkeypatch.setattr(sysconfig, "get_path", lambda _: tmp_path)
    if headers:
        (tmp_path / "Python.h").touch()
    with pytest.raises(ConfigError if message else CalledProcessError, match=message):
        launch.launch(SimpleNamespace(run=fail), (1,))
