"""An extension of Griffe, which is the library that reads the docstrings for the API reference."""

import re

import griffe


class DoctestExamples(griffe.Extension):
    """Renames each `Example:` to `Examples:`, the only section in which Griffe takes `>>>` for code."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"^Example:$", "Examples:", obj.docstring.value, flags=re.MULTILINE)
