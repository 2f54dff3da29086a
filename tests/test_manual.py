import re
from pathlib import Path

import pytest
import reference_page

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = {name: value for values in reference_page.MODULES.values() for name, value in values.items()}


def test_the_reference_is_up_to_date():
    assert (ROOT / "docs" / "reference.md").read_text() == reference_page.page(), "run `make reference`"


def arguments_of(name):
    return set(getattr(reference_page.signature_of(PUBLIC[name]), "parameters", ()))


def test_each_argument_is_described_by_its_docstring_or_by_a_name_that_it_cites():
    for name, value in PUBLIC.items():
        cited = {word for word in re.findall(r"`(?:fm\.)?(\w+)`", value.__doc__) if word in PUBLIC} - {name}
        own = set(re.findall(r"`(\w+)|^ +(\w+):", value.__doc__, re.MULTILINE))
        assert not arguments_of(name).difference(*own, *map(arguments_of, cited)), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], path
