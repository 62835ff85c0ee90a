import json

import pytest
from support import causal_model, peak, python, tokens, with_lora

import relight
from relight.cli import main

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
        (["run", "missing.py"], 2, "no such script: 'missing.py'"),
        (["run", "-m", "missing"], 2, "no module named 'missing'"),
        (["run", "--budget", "lots", "echo.py"], 2, "'lots' is not a size"),
        (["plan", "x", "--tokens", "0"], 2, "not a count"),
        (["plan", "x", "--quantize", "4bit"], 2, "add --lora"),
    ],
)
def test_answers_that_need_no_torch(arguments, status, message, folder):
    (folder / "torch.py").write_text("raise SystemExit('torch was imported')")
    result = python("-m", "relight", *arguments, cwd=folder)
    assert result.returncode == status and message in result.stderr
    assert len(result.stderr.splitlines()) == bool(status)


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


def plan(capsys, *arguments):
    assert main(["plan", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_plan_is_within_a_tenth_of_the_real_model(kind, lora, tmp_path, capsys):
    sizes = {"hidden_size": 128, "intermediate_size": 448, "head_dim": 32, "num_hidden_layers": 6}
    model = causal_model(kind, vocab_size=1500, **sizes)
    model.config.save_pretrained(tmp_path)
    answer = plan(capsys, tmp_path, "--tokens", 192, "--device", "CPU", *["--lora", 4] * lora)
    model, batch = with_lora(model, lora_dropout=0.0) if lora else model, tokens(1, 192)

    def step():
        model(**batch).loss.backward()

    step()
    assert answer["weights_bytes"] == sum(p.nbytes for p in model.parameters())
    assert answer["plain_peak_bytes"] == pytest.approx(peak(step), rel=0.1)
    relight.enable(model, "min", chunk_loss=True)
    assert answer["floor_peak_bytes"] == pytest.approx(peak(step), rel=0.1)


def test_the_longest_sequence_and_largest_batch_just_fit(tmp_path, capsys):
    causal_model(hidden_size=256, intermediate_size=896, head_dim=64).config.save_pretrained(
        tmp_path
    )
    common = tmp_path, "--lora", 8, "--quantize", "nf4", "--memory", "200 MB"
    answer = plan(capsys, *common, "--tokens", "1k", "--effective-batch", 24)
    longest, largest = answer["longest_sequence"], answer["largest_micro_batch"]
    assert plan(capsys, *common, "--tokens", longest)["fits"]
    assert not plan(capsys, *common, "--tokens", int(1.05 * longest))["fits"]
    assert not plan(capsys, *common, "--tokens", 1024, "--batch", largest + 1)["fits"]
    assert answer["micro_batch"] * answer["accumulation_steps"] == 24
    assert 1 < answer["micro_batch"] <= largest


def test_a_plan_prints_and_draws(tmp_path, capsys):
    causal_model().config.save_pretrained(tmp_path)
    main(["plan", str(tmp_path), "--memory", "1GiB", "--plot", str(tmp_path / "plan.svg")])
    assert "It fits in 1.0 GiB" in capsys.readouterr().out
    assert "current plan" in (tmp_path / "plan.svg").read_text()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "has no config.json"),
        ("{", "config is broken"),
        ('{"model_type": "nonesuch"}', "config is broken or not supported"),
        ('{"model_type": "vit"}', "cannot build a causal language model"),
    ],
)
def test_a_bad_model_gets_one_line(config, message, tmp_path, capsys):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(SystemExit, match="2"):
        main(["plan", str(tmp_path)])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
