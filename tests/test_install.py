"""The package as users get it: built, installed elsewhere, and run away from the checkout."""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import loopserve
from tests.models.test_recurrent_llama import EXAMPLE, retrofit

ROOT = Path(__file__).parents[1]
PIP, ALONE = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation", "--no-index")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_once_installed(tmp_path, source):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "loopserve", project / "loopserve", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(*PIP, "wheel", *ALONE, "--wheel-dir", tmp_path, project)
        (package,) = tmp_path.glob("*.whl")
    else:
        author = ("-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false")
        for arguments in (("init",), ("add", "."), (*author, "commit", "-m", "All")):
            run("git", *arguments, cwd=project)
        package = f"git+{project.as_uri()}"
    run(*PIP, "install", *ALONE, "--target", site, package)
    shutil.rmtree(project)

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}}
    program = "from loopserve.system import extras; print(extras.__file__); print(extras.missing_extra('', 'eval'))"
    path, advice = run(sys.executable, "-c", program, **elsewhere).splitlines()
    assert path.startswith(str(site))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert shlex.split(advice.partition(" pip install ")[2]) == [extras["eval"][0], *extras["plot"]]
    assert "245-30=215" in run(site / "bin" / "loopserve", "generate", "--device", "cpu", **elsewhere)


def test_the_example_plug_in_runs_once_installed(tmp_path):
    site, model = tmp_path / "site", tmp_path / "model"
    run(*PIP, "install", *ALONE, "--target", site, EXAMPLE)
    assert f"Requires-Dist: loopserve=={loopserve.__version__}\n" in next(site.glob("*/METADATA")).read_text()
    wanted = int(retrofit(model)(torch.tensor([[5, 6, 7]]))[0, -1].argmax())
    program = (
        "from loopserve import LLM, SamplingParams\n"
        "(output,) = LLM('model', device='cpu').generate([[5, 6, 7]], SamplingParams(temperature=0, max_tokens=1))\n"
        "print(*output.outputs[0].token_ids)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (site, ROOT)))}
    assert run(sys.executable, "-c", program, cwd=tmp_path, env=environment) == f"{wanted}\n"
