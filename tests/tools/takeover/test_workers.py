"""Python processes that a script starts, and what the run says at its end."""

from pathlib import Path

import pytest
from support import python

from relight.tools.takeover import libraries

RUN = "-m", "relight", "run", "--budget", "min"

WORKER = """
def train():
    from support import causal_model, tokens

    model, runs = causal_model(), []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: runs.append(None))
    model.gradient_checkpointing_enable()
    model(**tokens()).loss.backward()
    print(f"ran {len(runs)}\\n", end="", flush=True)

if __name__ == "__main__":
    train()
"""

LAUNCHER = """
import multiprocessing, subprocess, sys
import worker

if __name__ == "__main__":
    spawned = multiprocessing.get_context("spawn").Process(target=worker.train)
    spawned.start()
    spawned.join()
    torchrun = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *torchrun, "worker.py"])
"""


def run(folder, script, *options, **env):
    (folder / "script.py").write_text(script)
    (temporary := folder / "temporary").mkdir()
    result = python(*RUN, *options, "script.py", cwd=folder, env={"TMPDIR": str(temporary)} | env)
    assert result.returncode == 0, result.stderr
    assert not list(temporary.glob("relight-*"))
    return result, [line for line in result.stderr.splitlines() if line.startswith("relight:")]


def starting(code, flags=()):
    return f"import subprocess, sys; subprocess.run([sys.executable, *{flags}, '-c', {code!r}])\n"


def test_workers_are_taken_over_with_one_opening_line_and_one_report(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    result, said = run(tmp_path, LAUNCHER, "--report")
    assert result.stdout == "ran 1\nran 1\n"
    assert said[0] == "relight: checkpointing 4 blocks of LlamaForCausalLM, budget min."
    assert (
        result.stderr.count("relight: checkpointing") == result.stderr.count("Extra compute") == 1
    )
    assert "never took over" not in result.stderr


def test_a_forked_worker_that_enables_relight_itself_counts(tmp_path):
    script = """if True:
        import multiprocessing, relight, support
        def train():
            support.one_step(relight.enable(support.stack(), "min"))
        forked = multiprocessing.get_context("fork").Process(target=train)
        forked.start(), forked.join()
        assert forked.exitcode == 0
    """
    assert run(tmp_path, script)[1] == []


# An empty file stands in for timm, which would import torch.
JOINED = "import sys, timm; print('relight.tools.takeover' in sys.modules)"


@pytest.mark.parametrize(
    ("launch", "joins"),
    [
        ("subprocess.run(command, env={**os.environ, 'PYTHONPATH': 'own'})", True),
        ("os.environ['PYTHONPATH'] = 'own'; subprocess.run(command)", True),
        ("os.system(shlex.join(command))", True),
        ("os.execv(command[0], command)", True),
        ("subprocess.run(command, env={'PYTHONPATH': 'own'})", False),
    ],
)
def test_a_worker_joins_if_it_inherits_the_environment(launch, joins, tmp_path):
    (tmp_path / "timm.py").touch()
    script = f"import os, shlex, subprocess, sys\ncommand = [sys.executable, '-c', {JOINED!r}]\n"
    result, said = run(tmp_path, script + launch)
    assert result.stdout == f"{joins}\n"
    assert len(said) == 1 and "never took over" in said[0]


def test_one_line_takes_over_a_worker_that_inherits_nothing(tmp_path):
    """As on a Ray cluster, where the libraries are imported before the training function runs."""
    (tmp_path / "worker.py").write_text(WORKER)
    code = "import support, worker, relight; relight.install('min'); worker.train()"
    result = python("-c", code, cwd=tmp_path)
    assert result.stdout == "ran 1\n" and "relight: checkpointing 4 blocks" in result.stderr


def test_a_second_install_reaches_a_model_that_has_trained():
    code = """if True:
        import relight, support
        relight.install("min")
        model, own = support.causal_model(), relight.enable(support.causal_model(), "2MiB")
        for each in model, own:
            each.gradient_checkpointing_enable()
            support.language_step(each)
        relight.install("1MiB")
        for each in model, own:
            each.gradient_checkpointing_enable()
            print(relight.report(each).to_dict()["budget"] // 2**20)
    """
    assert python("-c", code).stdout.split() == ["1", "2"]


def test_a_helper_imports_nothing_more_and_keeps_its_sitecustomize(tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("OWNER = 'user'")
    code = "import sys, sitecustomize as s; print(s.OWNER, sorted(sys.modules), sys.path)"
    result, said = run(tmp_path, starting(code), PYTHONPATH=site)
    assert result.stdout == python("-c", code, env={"PYTHONPATH": site}).stdout
    assert result.stderr.splitlines() == said and len(said) == 1  # the script's closing line


def test_a_python_that_lacks_relight_is_left_alone(tmp_path):
    (tmp_path / "torch.py").write_text("print('its own torch')")
    result, said = run(
        tmp_path, starting("import sys; sys.modules['relight'] = None; import torch")
    )
    assert result.stdout == "its own torch\n" and result.stderr.splitlines() == said


def test_a_worker_waits_for_every_library_that_is_patched():
    source = (Path(libraries.__file__).parent / "startup" / "sitecustomize.py").read_text()
    listed = source.partition("LIBRARIES = (")[2].partition(")")[0]
    assert all(f'"{module.partition(".")[0]}"' in listed for module, _ in libraries.PATCHES)


@pytest.mark.parametrize(
    ("version", "message"), [("1.5.2", "1.5.2 is older than 1.6"), ("9.0", "is not as expected")]
)
def test_a_library_that_cannot_be_patched_still_imports(version, message, tmp_path):
    (package := tmp_path / "accelerate").mkdir()
    (package / "__init__.py").write_text(f"__version__ = {version!r}\nfrom . import accelerator")
    (package / "accelerator.py").touch()
    _, (reason, closing) = run(tmp_path, "import accelerate\n" + starting("import accelerate"))
    assert message in reason and closing.endswith("for the reason given above.")


def test_the_flag_to_tile_reaches_a_worker(tmp_path):
    worker = (
        "from support import causal_model, tokens; model = causal_model(); "
        "model.gradient_checkpointing_enable(); model(**tokens(2, 256)).loss.backward()"
    )
    result, _ = run(tmp_path, starting(worker), "--tile", "--budget", "min")
    assert "Tiled: model.layers." in result.stderr


def test_fast_and_what_overrides_it_reach_a_worker(tmp_path):
    worker = "import worker; worker.train()"
    (tmp_path / "worker.py").write_text(WORKER)
    _, lines = run(tmp_path, starting(worker), "--budget", "1GiB", "--fast", "--no-compile")
    assert lines[0].endswith("budget 1.0 GiB, chunked loss, tiles if needed.")


def test_the_flag_to_compile_reaches_a_worker(tmp_path):
    worker = (
        "from support import causal_model, tokens; model = causal_model(); "
        "layer = type(model.model.layers[0]); "
        "layer.forward = lambda self, x, *_, **__: self.self_attn.q_proj(x); "
        "model.gradient_checkpointing_enable(); model(**tokens()).loss.backward()"
    )
    result, _ = run(tmp_path, starting(worker), "--compile")
    assert result.stderr.count("relight: compiling") == 1 and "not compiled" not in result.stderr
