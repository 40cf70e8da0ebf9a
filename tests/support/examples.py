"""Runs the Python examples of the README and the docs."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
GUIDES = ROOT / "docs/guides.md"  # tests/interop/guides_job.py runs its examples.
PAGES = [ROOT / "README.md", *sorted({*(ROOT / "docs").glob("*.md")} - {GUIDES})]


def examples(page, *, heavy):
    """A page's examples. One whose first line is `# Needs torch`, or the like, is heavy."""
    blocks = _python_blocks(page.read_text())
    return [block for block in blocks if heavy or not block.startswith("# Needs ")]


def guides():
    """The examples of each guide, by its heading."""
    sections = GUIDES.read_text().split("\n## ")[1:]
    return {section.partition("\n")[0]: _python_blocks(section) for section in sections}


def run_examples(page, server, directory, *, heavy):
    """Runs them in order as one program, on a server whose `my-bucket` is empty."""
    _empty_bucket(server.client)
    script = directory / "page.py"
    script.write_text("\n".join(examples(page, heavy=heavy)))
    environment = {**os.environ, **server.environment, "HOME": str(directory)}
    ended = subprocess.run(
        [sys.executable, script], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert ended.returncode == 0, f"{page.name}:\n{ended.stderr}"


def _python_blocks(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def _empty_bucket(client):
    if "my-bucket" not in [bucket["Name"] for bucket in client.list_buckets()["Buckets"]]:
        client.create_bucket(Bucket="my-bucket")
    for page in client.get_paginator("list_objects_v2").paginate(Bucket="my-bucket"):
        for item in page.get("Contents", ()):
            client.delete_object(Bucket="my-bucket", Key=item["Key"])
