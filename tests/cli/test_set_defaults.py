import json
import shutil

import pytest

from loopserve.cli import main
from tests.checkpoints import DEMO


def test_saved_defaults_apply_to_generate_and_not_to_eval(run, capsys, tmp_path):
    def set_defaults(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["set-defaults", *map(str, arguments)])
        return ended.value.code, "".join(capsys.readouterr())

    def depths(*flags):
        return json.loads(run("generate", "96+149-30=", "--max-tokens", 4, "-o", "-", *flags).out)["exit_depths"]

    folder = shutil.copytree(DEMO, tmp_path / "model")
    (path := folder / "generation_config.json").write_text('{"top_k": 5}')
    flags = "--exit-rule", "kl", "--exit-threshold", 2, "--max-loops", 3
    assert set_defaults(folder, *flags) == set_defaults(folder) == (0, "max_loops 3, exit_rule kl, exit_threshold 2\n")
    assert depths("-m", folder) == depths(*flags) != depths()
    assert depths("-m", folder, "--exit-rule", "gate", "--max-loops", 4) == depths()
    full = json.loads(run("eval", "-m", folder, "--limit", 1, "--max-tokens", 2, "--max-loops", 4, "-o", "-").out)
    assert (full["setting"], full["mean_loops"]) == ("full depth", 4)

    for arguments, cause in [
        ((folder, "--exit-rule", "entropy"), "needs an exit_threshold"),
        ((folder, "--max-loops", 0), "max_loops must be"),
        (("demo", "--max-loops", 2), "copy it first"),
    ]:
        status, printed = set_defaults(*arguments)
        assert status == 1 and cause in printed
    assert set_defaults(folder, "--exit-rule", "gate") == (0, "max_loops 3, exit_rule gate, exit_threshold 0.5\n")
    assert json.loads(path.read_text()) == {"top_k": 5, "exit_rule": "gate", "max_loops": 3}
