"""The examples, links and anchors of a Markdown page."""

import re
from collections import Counter
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt


@dataclass(frozen=True)
class Example:
    """One shell command, one block of Python, or one file to save."""

    line: int
    kind: str  # "sh", "python" or "file"
    text: str
    file: str | None = None


def examples(page):
    for block in _tokens(page):
        if block.type != "fence":
            continue
        first, language = block.map[0] + 2, block.info.partition(" ")[0]
        if title := re.search(r'title="(.+?)"', block.info):
            yield Example(first, "file", block.content, title[1])
        elif language == "python":
            yield Example(first, "python", block.content)
        elif language in ("sh", "bash") or (not language and re.match("(sayso|python|pip) ", block.content)):
            for command in re.finditer(r"^[^#\n](?:\\\n|.)*", block.content, re.MULTILINE):
                line = first + block.content.count("\n", 0, command.start())
                yield Example(line, "sh", command[0].replace("\\\n", ""))


def broken_links(page):
    """The relative links and images of a page that lead to no file, or to no heading."""
    inline = [child for token in _tokens(page) for child in token.children or ()]
    links = [link for child in inline if (link := child.attrs.get("href") or child.attrs.get("src"))]
    return [link for link in links if not _resolves(page, urlsplit(link))]


def anchors(page):
    """The anchors that GitHub gives to the headings of a page."""
    tokens, seen = _tokens(page), Counter()
    for place, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[place + 1].children)
            anchor = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def _resolves(page, link):
    if link.scheme or link.netloc:
        return True
    target = page.parent / unquote(link.path) if link.path else page
    if link.fragment and target.suffix == ".md" and target.exists():
        return unquote(link.fragment) in anchors(target)
    return target.exists()


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
