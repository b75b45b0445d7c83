"""The manual's links lead somewhere."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [
    *ROOT.glob("*.md"),
    *ROOT.glob("docs/*.md"),
    ROOT / "examples/README.md",
    ROOT / "benchmarks/README.md",
]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_link_within_the_repository_names_a_file_and_a_heading_that_exist():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\((?!https?:)(\S+?)\)", re.sub(r"`[^`\n]*`", "code", prose(page)))
    ]
    assert len(links) > 50
    assert [(page.name, link) for page, link in links if not leads_somewhere(page, link)] == []


def test_every_page_that_the_source_names_exists():
    """Docstrings and error messages send readers to them."""
    links = {
        link
        for file in (ROOT / "src").rglob("*.py")
        for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text())
    }
    assert links and [link for link in links if not leads_somewhere(ROOT / "README.md", link)] == []
