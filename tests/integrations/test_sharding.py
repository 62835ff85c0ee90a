from support import ROOT, python


def test_zero3_with_different_experts_on_each_rank_and_its_traffic():
    result = python(ROOT / "tests" / "programs" / "zero_leaves.py", processes=2)
    assert result.returncode == 0, result.stderr[-6000:]
    assert result.stdout.count("passed") == 2
