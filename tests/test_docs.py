"""What the manual links to and names exists. test_examples.py runs its examples."""

import re

import pytest

import recmodels
from benchmarks.__main__ import SUITES
from docs import make_settings
from recmodels.models.registry import CONF, preset_names
from tests.manual import PAGES, ROOT, blocks, text_of

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def example(name):
    """Return the source of the file in docs/extending.md that registers this model."""
    sources = blocks(ROOT / "docs/extending.md", "python")
    (source,) = [source for source in sources if f'register("{name}"' in source]
    return source


@each_page
def test_links_lead_to_files(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(path), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors


@each_page
def test_the_benchmark_suites_and_make_targets_exist(page):
    suites = re.findall(r"python\s+-m\s+benchmarks\s+([a-z][\w-]*)", text_of(page))
    assert set(suites) <= set(SUITES)
    targets = re.findall(r"`make\s+([\w-]+)", text_of(page))
    targets += re.findall(r"^make ([\w-]+)", "".join(blocks(page, "sh")), re.MULTILINE)
    assert set(targets) <= set(re.findall(r"^([\w-]+):", text_of(ROOT / "Makefile"), re.MULTILINE))


def test_the_settings_page_is_current():
    assert text_of(make_settings.PAGE) == make_settings.page(), "run python -m docs.make_settings"


def test_the_api_reference_has_everything_that_the_package_exports():
    documented = re.findall(r"^::: recmodels\.(\w+)$", text_of(ROOT / "docs/reference.md"), re.MULTILINE)
    assert sorted(documented) == sorted(recmodels.__all__)


def test_the_modules_presets_and_studies_of_the_papers_exist():
    page = text_of(ROOT / "docs/papers.md")
    rows = re.findall(r"^\|.*\|(.*)\|(.*)\|(.*)\|$", page, re.MULTILINE)
    modules, presets, studies = (
        set(re.findall(r"`(.*?)`", " ".join(column))) for column in zip(*rows, strict=True)
    )
    assert len(rows) == page.count("\n|")
    assert modules and [module for module in modules if not (ROOT / "recmodels" / module).exists()] == []
    assert presets <= set(preset_names())
    assert {name for name in preset_names() if name.endswith("_paper")} <= presets
    assert studies == {path.stem for path in (CONF / "experiment").glob("*.yaml")}
