import sys

import pytest
from support import python

from relight.tools.cli import main

ECHO = """
import sys
print(__name__, sys.argv[1:], "torch" in sys.modules)
sys.exit(7)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "echo script.py").write_text(ECHO)
    (tmp_path / "echo.py").write_text(ECHO)
    return tmp_path


@pytest.mark.parametrize("target", [["echo script.py"], ["-m", "echo"]])
def test_a_script_gets_its_own_arguments_and_status(target, folder):
    theirs = ["--budget", "x y", "-m", "--", "--help"]
    result = python("-m", "relight", "run", "--budget", "1.5 GB", *target, *theirs, cwd=folder)
    assert (result.returncode, result.stdout) == (7, f"__main__ {theirs} False\n")
    assert result.stderr.startswith("relight: never took over")


def test_a_command_is_found_on_the_path(tmp_path):
    (command := tmp_path / "train-cli").write_text(f"""#!{sys.executable}
import sys, torch, torch.utils.checkpoint as stock
stock.checkpoint(torch.nn.Linear(4, 4), torch.ones(4), use_reentrant=False).sum().backward()
print(sys.argv[1:])
sys.exit(7)
""")
    command.chmod(0o755)
    arguments = "run", "--budget", "min", "train-cli", "train", "x y.yaml"
    result = python("-m", "relight", *arguments, env={"PATH": str(tmp_path)})
    assert (result.returncode, result.stdout) == (7, "['train', 'x y.yaml']\n")
    assert "budget min" in result.stderr and "relight report" in result.stderr


def test_the_rank_that_the_deepspeed_launcher_adds_goes_to_the_script(folder):
    result = python(
        "-m", "relight", "--local_rank=1", "run", "echo.py", cwd=folder, env={"RANK": "1"}
    )
    assert (result.stdout, result.stderr) == ("__main__ ['--local_rank=1'] False\n", "")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--help"], 0, ""),
        (["run"], 2, "name a script"),
        (["run", "missing.py"], 2, "no such script or command: 'missing.py'"),
        (["run", "-m", "missing"], 2, "no module named 'missing'"),
        (["run", "--budget", "lots", "echo.py"], 2, "'lots' is not a size"),
        (["run", "--budget", "0.8", "echo.py"], 2, '"80%" for a share of the device, or "0.8GiB"'),
        (["run", "--help"], 0, ""),
        (["run", "--budget", "1e30", "echo.py"], 2, "more than any machine has"),
        (["run", "--budget", "1e400GB", "echo.py"], 2, "more than any machine has"),
        (["run", "-m", "json.missing"], 2, "no module named 'json.missing'"),
        (["run", "-m", "echo.inner"], 2, "no module named 'echo.inner'"),
        (["run", "-m", "email"], 2, "no module named 'email' that can be run"),
        (["plan", "x", "--tokens", "0"], 2, "not a count"),
        (["plan", "x", "--quantize", "4bit"], 2, "add --lora"),
    ],
)
def test_answers_that_need_no_torch(arguments, status, message, folder):
    (folder / "torch.py").write_text("raise SystemExit('torch was imported')")
    result = python("-m", "relight", *arguments, cwd=folder)
    assert result.returncode == status and message in result.stderr
    assert len(result.stderr.splitlines()) == bool(status)


@pytest.mark.parametrize(("budget", "warnings"), [("24", 1), ("24B", 0), ("80%", 0)])
def test_a_budget_without_a_unit_gets_one_warning(budget, warnings, folder):
    result = python("-m", "relight", "run", "--budget", budget, "echo.py", cwd=folder)
    assert result.returncode == 7 and result.stderr.count('meant "24GiB"') == warnings


def test_a_source_tree_that_is_not_installed_runs(monkeypatch, capsys):
    monkeypatch.setattr("sys.path", [])  # where package metadata is looked for
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert "not installed" in capsys.readouterr().out


@pytest.mark.parametrize(("size", "warnings"), [(1e6, 1), (1.0, 0)])
def test_a_scaler_that_skips_every_step_gets_one_warning(size, warnings, tmp_path):
    (tmp_path / "train.py").write_text(f"""if True:
        import torch
        layer, scaler = torch.nn.Linear(4, 1), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(layer.parameters())
        for _ in range(30):
            with torch.autocast("cpu", torch.float16):
                loss = layer(torch.full((4,), {size})).float().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    """)
    result = python("-m", "relight", "run", tmp_path / "train.py")
    assert result.returncode == 0 and result.stderr.count("forward overflows") == warnings
