import re

import pytest

from tests.support.examples import GUIDES, PAGES, ROOT, examples, run_examples


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page, heavy=False)], ids=lambda page: page.name
)
def test_the_examples_run(page, moto, tmp_path):
    run_examples(page, moto, tmp_path, heavy=False)


def test_every_link_leads_to_a_file_and_the_readme_lists_every_page():
    links = {
        page: {
            (page.parent / target).resolve()
            for target in re.findall(r"\]\((?!https?:)([^)#\s]+)[^)\s]*\)", page.read_text())
        }
        for page in [*PAGES, GUIDES, ROOT / "CONTRIBUTING.md"]
    }
    assert [path for targets in links.values() for path in targets if not path.exists()] == []
    assert links[PAGES[0]] >= {*PAGES[1:], GUIDES}


def test_every_link_to_a_section_leads_to_a_heading():
    broken = [
        f"{page.name}: {target}#{anchor}"
        for page in [*PAGES, GUIDES]
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#([^)\s]+)\)", page.read_text())
        if anchor not in anchors(page.parent / target if target else page)
    ]
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
