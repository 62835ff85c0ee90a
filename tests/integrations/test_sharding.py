from support import ROOT, python


def test_zero3_ranks_that_use_different_experts():
    result = python(ROOT / "tests" / "programs" / "zero_leaves.py", processes=2)
    assert result.returncode == 0, result.stderr[-6000:]
    assert result.stdout.count("passed") == 2
