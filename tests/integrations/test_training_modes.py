"""Real engines and trainers, in processes of their own. Ranks talk over gloo on loopback."""

import pytest
from support import ROOT, python

PROGRAMS = ROOT / "tests" / "programs"
RUN = "-m", "relight", "run", "--budget", "min"


def assert_passes(result, names=("",), times=1):
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]
    for name in names:
        assert result.stdout.count(f"{name} passed".strip()) == times


@pytest.mark.parametrize(
    "engines", ["single", "ddp ddp-unused", "zero1 zero2", "zero3", "fsdp1 fsdp2"]
)
def test_the_matrix(engines):
    ranks = 1 if engines == "single" else 2
    result = python(PROGRAMS / "matrix.py", *engines.split(), processes=ranks)
    assert_passes(result, engines.split(), ranks)


def test_ranks_with_different_plans_replay_the_same_collectives():
    assert_passes(python(PROGRAMS / "parallel.py", processes=2), times=2)


@pytest.mark.parametrize(
    ("ranks", "kinds"), [(1, ["sft", "grpo", "resumed"]), (2, ["trainer", "reward", "dpo"])]
)
def test_an_unedited_script(ranks, kinds, tmp_path):
    result = python(*RUN, PROGRAMS / "trainers.py", tmp_path, *kinds, processes=ranks)
    assert_passes(result, kinds, ranks)
    opening = [line for line in result.stderr.splitlines() if line.startswith("relight:")]
    assert len(opening) == len(kinds) + ("resumed" in kinds)  # one for each run, from rank 0
    assert all(f"effective batch {4 * ranks} " in x and "4 optimizer steps" in x for x in opening)
    assert result.stderr.count("relight report: peak") == 1
    assert ("worst of 2 ranks" in result.stderr) == (ranks == 2)
    assert "relight/extra_compute" in result.stdout


def test_check_and_report_on_a_trainer(tmp_path):
    options = "--check", "--report", "--chunk-loss"
    result = python(*RUN, *options, PROGRAMS / "trainers.py", tmp_path, "trainer")
    assert_passes(result, ["trainer"])
    assert result.stderr.count("relight check: ok") == 2
    assert "Loss chunks" in result.stderr


def test_check_leaves_no_trace_on_a_run(tmp_path):
    kinds = "sft", "dpo", "grpo", "restless"
    result = python(PROGRAMS / "checked.py", tmp_path, *kinds)
    assert_passes(result, kinds)
    assert result.stderr.count("relight check: ok") == len(kinds)


def test_the_fsdp_option_of_accelerate():
    result = python(*RUN, PROGRAMS / "accelerate_fsdp.py")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("relight: checkpointing 4 blocks") == 1
