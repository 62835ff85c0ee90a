from support import ROOT, python


def test_direct_calls_of_torchs_checkpoint_share_one_budget():
    done = python(ROOT / "tests/programs/calls.py")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("checkpointing the calls of torch.utils.checkpoint.checkpoint") == 1
    assert "left to it, because saved-tensor hooks" in done.stderr
    assert "never took over" not in done.stderr
