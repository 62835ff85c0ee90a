import re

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
def test_the_examples_run(page):
    result = python("-W", "error::UserWarning", "-c", EXAMPLES[page])
    assert result.returncode == 0, result.stderr
    assert ("relight check: ok." in result.stdout) == ("relight.check(" in EXAMPLES[page])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_reference_covers_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in relight.__all__ if f"`relight.{name}" not in reference] == []
