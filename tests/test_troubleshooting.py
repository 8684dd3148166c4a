"""The troubleshooting page quotes messages that the code gives."""

import ast
import re

from tests.support.paths import ROOT


def test_every_heading_is_part_of_a_message():
    trees = (ast.parse(file.read_text()) for file in (ROOT / "src").rglob("*.py"))
    texts = [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    said = "\n".join(text for text in texts if isinstance(text, str))
    page = (ROOT / "docs/guide/troubleshooting.md").read_text()
    quoted = re.findall(r"^(?:###|\|) `([^`]+)`", page, re.MULTILINE)
    assert len(quoted) > 20
    assert [text for text in quoted if not all(part in said for part in text.split(", in "))] == []
