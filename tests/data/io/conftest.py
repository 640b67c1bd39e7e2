import pytest

from recmodels.data.io.advice import advice_for


@pytest.fixture
def saved(tmp_path):
    """Write text (as UTF-8) or bytes to a file, and return its path."""

    def save(content, name="ratings.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def as_train():
    """Errors name settings as `recmodels train` takes them."""
    with advice_for("train"):
        yield
