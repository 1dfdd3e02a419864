import ast
import inspect
import re

import pytest

import deeppose
from experiments import docs
from tools import api_reference

DOCUMENTED_NAMES = " ".join(api_reference.SECTIONS.values()).split()


@pytest.mark.parametrize("page", docs.PAGES, ids=lambda page: page.name)
def test_tables_match_recorded_results(page):
    assert page.read_text("utf-8") == docs.fill_tables(page)


@pytest.mark.parametrize(
    "page",
    [docs.ROOT / "README.md", *sorted(docs.ROOT.glob("docs/*.md"))],
    ids=lambda page: page.name,
)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{path}#{anchor}"


def test_api_reference_is_current():
    actual = api_reference.PAGE_PATH.read_text("utf-8")
    assert actual == api_reference.render_page(), "run `make api-docs`"


def test_api_reference_lists_every_public_name():
    error_names = {error_type.__name__ for error_type in deeppose.DeepPoseError.__subclasses__()}
    assert set(DOCUMENTED_NAMES) == set(deeppose.__all__) - error_names


@pytest.mark.parametrize("public_name", DOCUMENTED_NAMES)
def test_public_docstring_has_arguments_result_and_example(public_name):
    for name, target in api_reference.iterate_public_objects(public_name):
        sections = api_reference.parse_docstring(target)
        example = re.search(r"```python\n(.+?)```", sections.get("Example", ""), re.DOTALL)
        assert sections[""] and example, name
        ast.parse(example[1])
        if inspect.isfunction(target) or inspect.ismethod(target):
            expected = [parameter.name for parameter in api_reference.get_parameters(target)]
            assert list(api_reference.parse_entries(sections.get("Args", ""))) == expected, name
            if inspect.signature(target).return_annotation is not None:
                assert sections.keys() & {"Returns", "Yields"}, name
