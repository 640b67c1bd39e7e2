"""The examples in the package's docstrings pass, as they would under `pytest --doctest-modules FILE`."""

import doctest
from importlib import import_module

import pytest
import torch

from tests.manual import ROOT, text_of


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


# The sources are searched as text, so that a module with no example is never imported.
FILES = [path for path in sorted((ROOT / "recmodels").rglob("*.py")) if ">>> " in text_of(path)]


@pytest.mark.parametrize("path", FILES, ids=module_name)
def test_docstring_examples_pass(path, tmp_path_factory, monkeypatch):
    if "import triton" in text_of(path):
        pytest.importorskip("triton")
    docstrings = doctest.DocTestFinder().find(import_module(module_name(path)))
    docstrings = [docstring for docstring in docstrings if docstring.examples]
    assert docstrings
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    report = []
    for docstring in docstrings:
        monkeypatch.chdir(tmp_path_factory.mktemp("docstring"))
        with torch.enable_grad():
            runner.run(docstring, out=report.append)
    if runner.failures:
        pytest.fail("".join(report), pytrace=False)
