"""The manual's examples. `scripts/test-python` puts the pages beside this file."""

import re
from pathlib import Path

import pytest
from harness import run_python


@pytest.mark.parametrize("page", ["README.md", "python.md"])
def test_examples(server, page):
    text = Path(__file__).with_name(page).read_text()
    examples = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert examples, f"{page} has no Python"
    for example in examples:
        assert "127.0.0.1:7420" in example
        run_python(example.replace("127.0.0.1:7420", server.address))
