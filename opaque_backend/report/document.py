"""One description of a report's content, which prints as text and as self-contained HTML."""

import abc
import dataclasses
import html
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

# Translucent colours over the page's own, so that it suits any theme without knowing which.
_STYLE = """
.ob-report { font: 14px/1.45 system-ui, sans-serif; max-width: 64em; }
.ob-report h4 { margin: 1.2em 0 .4em; }
.ob-report table { border-collapse: collapse; table-layout: auto; margin: .4em 0; }
.ob-report th, .ob-report td { text-align: left; vertical-align: top; padding: .25em .7em;
  border-bottom: 1px solid #8884; overflow-wrap: break-word; }
.ob-report pre { overflow: auto; max-height: 32em; padding: .6em;
  background: #8882; font-size: 12px; }
.ob-report summary { cursor: pointer; }
.ob-report .ob-flow { max-width: 44em; }
.ob-report .ob-box { border: 1px solid; border-left-width: 6px;
  border-radius: 6px; padding: .3em .7em; overflow-wrap: anywhere; }
.ob-report .ob-region { border-color: #3987e5; background: #3987e522; }
.ob-report .ob-island { border-color: #d9822b; background: #d9822b22; }
.ob-report .ob-group { border: 1px dashed #888; border-radius: 8px;
  padding: .2em .7em .6em; margin-top: .5em; }
.ob-report .ob-edge { margin-left: 1.5em; padding: .15em 0;
  font: 12px/1.6 ui-monospace, monospace; }
.ob-report .ob-detail { opacity: .8; font-size: 12px; }
.ob-report .ob-bar { height: 1.1em; min-width: 1px; border-radius: 2px; background: #888; }
.ob-report .ob-bar.ob-region { background: #3987e5; }
.ob-report .ob-bar.ob-island { background: #d9822b; }
"""
_BAR_CHARACTERS = 30


def _escaped(text: object) -> str:
    # Jupyter would typeset what stands between dollar signs.
    return html.escape(str(text)).replace("$", "<span>$</span>")


class Part(abc.ABC):
    @abc.abstractmethod
    def lines(self) -> Iterator[str]: ...

    @abc.abstractmethod
    def html(self) -> str: ...


@dataclasses.dataclass
class Text(Part):
    text: str
    # "p", "h4" or "pre"
    tag: str = "p"

    def lines(self) -> Iterator[str]:
        yield from ["", self.text] if self.tag == "h4" else self.text.splitlines()

    def html(self) -> str:
        return f"<{self.tag}>{_escaped(self.text)}</{self.tag}>"


@dataclasses.dataclass
class Folded(Part):
    """Long text. A terminal gets only the hint of how to ask for it."""

    title: str
    text: Callable[[], str]
    hint: str

    def lines(self) -> Iterator[str]:
        yield f"{self.title}: {self.hint}"

    def html(self) -> str:
        title, text = _escaped(self.title), _escaped(self.text())
        return f"<details><summary>{title}</summary><pre>{text}</pre></details>"


@dataclasses.dataclass
class Bar:
    share: float
    kind: str = ""

    def __str__(self) -> str:
        return "#" * round(self.share * _BAR_CHARACTERS)


@dataclasses.dataclass
class Table(Part):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def lines(self) -> Iterator[str]:
        rows = [list(map(str, row)) for row in [self.header, *self.rows]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            yield "  ".join(map(str.ljust, row, widths)).rstrip()

    def html(self) -> str:
        def cell(content: object) -> str:
            if not isinstance(content, Bar):
                return f"<td>{_escaped(content)}</td>"
            bar = f'<div class="ob-bar ob-{content.kind}" style="width: {content.share:.1%}"></div>'
            return f'<td style="width: 20em">{bar}</td>'

        head = "".join(f"<th>{_escaped(title)}</th>" for title in self.header)
        body = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in self.rows)
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


@dataclasses.dataclass(frozen=True)
class Box(Part):
    """One step of a picture, below the edge that leads into it. A group has `inside`."""

    kind: str
    title: str
    detail: str = ""
    edge: str = ""
    inside: tuple["Box", ...] = ()

    def lines(self) -> Iterator[str]:
        if self.edge:
            yield f"  | {self.edge}"
        if self.title:
            kind = "" if self.inside else f"[{self.kind}] "
            yield f"{kind}{self.title}  {self.detail}".rstrip()
        for box in self.inside:
            yield from ("    " * bool(self.title) + line for line in box.lines())

    def html(self) -> str:
        edge = f'<div class="ob-edge">&darr; {_escaped(self.edge)}</div>' * bool(self.edge)
        label = (
            f'<b>{_escaped(self.title)}</b> <span class="ob-detail">{_escaped(self.detail)}</span>'
        )
        inside = "".join(box.html() for box in self.inside)
        classes = f"ob-{self.kind}" + " ob-box" * (not self.inside)
        return edge + f'<div class="{classes}">{label * bool(self.title)}{inside}</div>' * bool(
            self.title or inside
        )


class Document(abc.ABC):
    @abc.abstractmethod
    def _parts(self) -> Iterator[Part]: ...

    def __repr__(self) -> str:
        text = "\n".join(line for part in self._parts() for line in part.lines())
        # A name from the user's model must not drive the terminal.
        return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)

    def _repr_html_(self) -> str:
        parts = "\n".join(part.html() for part in self._parts())
        classes = "ob-report tex2jax_ignore mathjax_ignore"
        return f'<div class="{classes}"><style>{_STYLE}</style>\n{parts}</div>'

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML file that needs nothing else."""
        head = '<meta charset="utf-8"><meta name="color-scheme" content="light dark">'
        page = f'<!doctype html><html lang="en"><head>{head}<title>opaque_backend</title></head>'
        body = f'<body style="margin: 1.5em">{self._repr_html_()}</body></html>\n'
        Path(path).write_text(page + body, encoding="utf-8", errors="backslashreplace")
