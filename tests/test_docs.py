"""The links and repository paths in the docs lead somewhere, as do the docs paths in the source."""

import os
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCE_DIRECTORIES = (".ci", "benchmarks", "csrc", "docker", "tests", "tools", "vllm_arc")
# The docs name these, but a build, a benchmark or the user makes them.
GENERATED = ("benchmarks/results", "docker/.env", "vllm_arc/_kernels")
# The cycle model cites these pages of other projects.
FOREIGN = ("docs/backend/SYCL.md", "docs/prefill-parity-", "docs/probe-gemv-")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """Returns the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, source):
    """Returns whether `link` exists, if it is taken to be relative to the file `source`."""
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


def source_files():
    yield from (ROOT / name for name in ("CMakeLists.txt", "Makefile", "pyproject.toml"))
    for top in SOURCE_DIRECTORIES:
        for directory, children, names in os.walk(ROOT / top):
            children[:] = set(children) - {"__pycache__", "_kernels", "results"}
            yield from (Path(directory, name) for name in names if not name.endswith(".so"))


def test_links():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    ]
    assert links
    assert not [f"{page.name}: {link}" for page, link in links if not resolves(link, page)]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert not [page for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in readme]


def test_repository_paths_in_the_docs():
    tops = "|".join(map(re.escape, ("docs", *SOURCE_DIRECTORIES)))
    paths = [
        (page, path.rstrip("."))
        for page in PAGES
        for path in re.findall(rf"(?<![\w./-])(?:{tops})/[\w./-]*", page.read_text())
    ]
    assert paths
    assert not [
        f"{page.name}: {path}"
        for page, path in paths
        if not ((ROOT / path).exists() or path.rstrip("/") in GENERATED)
    ]


def test_docs_paths_in_the_source():
    links = [
        (file, link)
        for file in source_files()
        for link in re.findall(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text("latin-1"))
        if not link.startswith(FOREIGN)
    ]
    assert links
    assert not [f"{file}: {link}" for file, link in links if not resolves(link, PAGES[0])]
