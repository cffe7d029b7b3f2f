"""`loopserve serve --config`."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import typer

from loopserve.cli import main
from loopserve.cli.options import EngineFlags
from loopserve.config import EngineConfig
from tests.cli.conftest import built_once

FILE = """\
# Both spellings of a name work.
model: from-file
served-model-name: [a, b]
api_key: 0123
allowed-origins:
  - https://example.org
enable-control: yes
enable-prefix-caching: false
no-async-scheduling: true
max-model-len: 2k
quantization: null
loop-layers: 12:18
hf-overrides: {rope_scaling: {factor: 2.0}}
compilation-config: {mode: 3}
trust-remote-code: true
exit-rule: kl
exit-threshold: 1e-2
"""


@pytest.fixture
def start(monkeypatch, tmp_path, capsys):
    """Gives the engine's config and the server's settings with which the command would start, or else its error."""
    seen = []
    monkeypatch.setattr(typer.main, "get_command", built_once)
    monkeypatch.setattr(
        EngineFlags, "load", lambda flags: nullcontext(SimpleNamespace(engine=EngineConfig(**flags.arguments())))
    )
    monkeypatch.setattr("loopserve.server.lifecycle.run", lambda config, settings, _: seen.append((config, settings)))

    def run(text, flags=""):
        (path := tmp_path / "serve.yaml").write_text(text)
        with pytest.raises(SystemExit):
            main(["serve", "--port", "0", "--config", str(path), *flags.split()])
        return seen.pop() if seen else capsys.readouterr().err

    return run


def test_a_file_means_what_its_flags_would(start):
    flags = """from-file --served-model-name a b --api-key 0123 --allowed-origins https://example.org --enable-control
        --no-enable-prefix-caching --no-async-scheduling --max-model-len 2000 --loop-layers 12:18
        --hf-overrides {"rope_scaling":{"factor":2.0}} --exit-rule kl --exit-threshold 0.01"""
    config, settings = start(FILE)
    assert (config.loop_layers, settings.api_key) == ([12, 18], "0123")
    assert start(FILE.replace("12:18", "[12, 18]")) == start("{}", flags) == (config, settings)


def test_flags_win(start):
    config, settings = start(FILE + "port: 70000", "typed --enable-prefix-caching --served-model-name c")
    assert (config.model, config.enable_prefix_caching, config.max_model_len) == ("typed", True, 2000)
    assert (settings.served_model_name, list(settings.served_model_alias)) == ("c", [])
    config, settings = start(FILE, "--exit-rule gate --served-model-name c d")
    assert (config.model, config.exit_rule, config.exit_threshold) == ("from-file", "gate", None)
    assert list(settings.served_model_alias) == ["d"]
    assert start(FILE, "--exit-rule kl")[0].exit_threshold == 0.01
    assert "give --config once" in start(FILE, "--config other.yaml")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seed: 1\nmax-loop: 3", "line 2: there is no option 'max-loop'. Did you mean max-loops?"),
        ("config: other.yaml", "there is no option 'config'"),
        ("max-loops: 3\nmax_loops: 2", "line 2: max-loops is set twice"),
        ("max-loops: many", "line 1: max-loops: "),
        ("api-key:", "line 1: api-key has no value"),
        ("api-key: [secret, other]", "api-key takes one plain value"),
        ("api-key: secret: 1", "line 1: not valid YAML"),
        ("hf-overrides: {a: !!python/name:os.getcwd ''}", "may hold only what JSON can"),
        ("", "must have a line for each flag"),
        ("--port 8000", "must have a line for each flag"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(start, text, cause):
    error = start(text)
    assert "serve.yaml" in error and cause in error and "secret" not in error
