import re
import shlex

import pytest
from support import ROOT, python

import relight

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    page.name: code
    for page in PAGES
    if (code := "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page, tmp_path):
    strict = "import relight, warnings; warnings.simplefilter('error', relight.RelightWarning)\n"
    result = python("-c", strict + EXAMPLES[page], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert ("relight check: ok." in result.stdout) == ("relight.check(" in EXAMPLES[page])


COMMANDS = re.findall(r"```sh\n(relight .*)\n```\n\n```\n([^`]*)```", PAGES[0].read_text())


@pytest.mark.parametrize(("command", "shown"), COMMANDS, ids=["plan", "run"])
def test_the_commands_of_the_readme_print_what_it_shows(command, shown):
    def outline(text):
        """Without the figures, or whether they were measured, which depend on the machine."""
        return re.sub(r"[\d.]+|\((measured|estimated)\)|host|device|\s", "", text)

    result = python("-m", *shlex.split(command), cwd=ROOT, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 0, result.stderr
    for piece in re.split(r"\n|, \.\.\.,?}?", shown):
        assert outline(piece) in outline(result.stdout + result.stderr)
    assert "Over budget: 0 of" in result.stderr or command.startswith("relight plan")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            words = [re.sub(r"[^\w -]", "", heading.lower()) for heading in headings]
            assert anchor in [each.replace(" ", "-") for each in words]


def test_the_reference_covers_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in relight.__all__ if f"`relight.{name}" not in reference] == []
