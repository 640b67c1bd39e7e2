from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def test_there_are_notebooks_and_they_are_saved_without_outputs():
    assert len(NOTEBOOKS) >= 4
    assert not any(outputs(nbformat.read(path, as_version=4)) for path in NOTEBOOKS)


def test_they_run_with_no_warning_and_leave_no_file(tmp_path):
    joined = new_notebook()
    for path in NOTEBOOKS:  # one kernel imports torch once; clearing its names keeps the notebooks apart
        joined.cells += [new_code_cell("%reset -f"), *nbformat.read(path, as_version=4).cells]
    NotebookClient(joined, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert any("image/png" in output.get("data", {}) for output in outputs(joined))
    assert [output.text for output in outputs(joined) if output.get("name") == "stderr"] == []
    assert not list(tmp_path.iterdir())
