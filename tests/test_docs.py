"""The manual's links lead somewhere, and so do the code's mentions of its pages."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    """Return the page without its code blocks, in which `#` starts no heading."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    links = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    assert [link for link in links if "://" not in link and not resolves(page, link)] == []


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_pages_that_tracked_files_mention_exist():
    # Not the end of a longer path, which is in another project's docs.
    pattern = r"(^|[^/A-Za-z])docs/[a-z_-]+\.md"
    found = subprocess.check_output(["git", "grep", "-IoE", pattern], cwd=ROOT, text=True)
    mentions = re.findall(r"^(.+?):.?(docs/\S+)$", found, flags=re.M)
    assert mentions
    assert [(file, page) for file, page in mentions if not (ROOT / page).exists()] == []
