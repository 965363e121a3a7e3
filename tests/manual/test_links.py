"""Every relative link and anchor in the manual leads somewhere."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub makes them. A repeated heading gets a number."""
    seen = Counter()
    for heading in re.findall(r"(?m)^#+ +(.*?) *$", prose(page)):
        text = re.sub(r"\]\(.*?\)", "", heading)
        name = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
        yield f"{name}-{seen[name]}" if seen[name] else name
        seen[name] += 1


def broken_links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    for link in re.findall(r"\]\(([^)\s]+)", text) + re.findall(r"(?m)^\[.+?\]: +(\S+)", text):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (url.fragment and url.fragment not in anchors(target)):
            yield link


def test_every_link_leads_somewhere():
    broken = [f"{page.name}: {link}" for page in PAGES for link in broken_links(page)]
    assert not broken, "\n".join(broken)


def test_a_missing_file_or_anchor_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# The `--for` flag\n```sh\n# comment\n```\n"
        "[good](#the---for-flag) [`code`](b.md) [two\nlines](a.md#comment) `f[0](x)`"
    )
    assert list(broken_links(page)) == ["b.md", "a.md#comment"]
