import pytest

from tests.support.examples import PAGES, examples, run_examples

HEAVY = [page for page in PAGES if examples(page, heavy=True) != examples(page, heavy=False)]


@pytest.mark.parametrize("page", HEAVY, ids=lambda page: page.name)
def test_the_examples_that_need_heavy_libraries_run(page, moto, tmp_path):
    run_examples(page, moto, tmp_path, heavy=True)
