"""The pages of the docs, and the examples and headings in them."""

import re

from helpers import ROOT

PAGES = [
    *(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "bench/README.md")),
    *sorted(ROOT.glob("docs/*.md")),
]


def examples(languages):
    """Each program and the output shown for it, by name."""
    found = {}
    for page in PAGES:
        pattern = rf"^```(?:{languages})\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
        blocks = re.findall(pattern, page.read_text(), re.M | re.S)
        found |= {f"{page.stem.replace('-', '_')}_{n}": block for n, block in enumerate(blocks)}
    return found


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
