"""The headline chart: CPU a token for each system, split by process.

It paints its own background, as an image cannot know the colour of the page that shows it.
"""

from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.measurement import Measurement
from benchmarks.report import Section, median, number

_WIDTH = 840
_MARGIN = 24
_BARS_X = 266
_BARS_WIDTH = 350
_BAR_HEIGHT = 22
_ROW = 30
_ROLES = {"router": "Router or frontend", "worker": "Two workers", "nats": "nats-server"}
_STYLE = """
text { font: 14px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-size: 18px } .title, .strong { font-weight: 600 } .note { font-size: 12px; fill: #59636e }
.card { fill: #ffffff; stroke: #d1d9e0 }
.router { fill: #2f81c9 } .worker { fill: #e69f00 } .nats { fill: #1a9e77 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .note { fill: #9ea7b3 } .card { fill: #0d1117; stroke: #3d444d }
}
"""


def draw_chart(sections: Sequence[Section], footnote: str) -> str:
    title = "Server CPU for each streamed token (less is better)"
    parts, y = [_text(_MARGIN, 38, title, "title"), *_legend(64)], 104
    for section in sections:
        parts += _panel(section, y)
        y += 54 + _ROW * len(section.measurements)
    parts.append(_text(_MARGIN, y - 6, footnote, "note"))
    height = y + 14
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" role="img">',
            f"<title>{title}</title>",
            f"<style>{_STYLE}</style>",
            f'<rect class="card" x="0.5" y="0.5" width="{_WIDTH - 1}" height="{height - 1}" rx="8"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _legend(y: int) -> Iterator[str]:
    x = _MARGIN
    for role, label in _ROLES.items():
        yield f'<rect class="{role}" x="{x}" y="{y - 10}" width="12" height="12" rx="2"/>'
        yield _text(x + 18, y, label, "note")
        x += 44 + 6 * len(label)


def _panel(section: Section, y: int) -> Iterator[str]:
    runs = {name: _median_run(runs) for name, runs in section.measurements.items()}
    scale = _BARS_WIDTH / max(run.us_per_token for run in runs.values())
    yield _text(_MARGIN, y, section.title, "strong")
    yield _text(_BARS_X, y, section.method, "note")
    for row, (name, run) in enumerate(runs.items()):
        top, x = y + 14 + _ROW * row, float(_BARS_X)
        yield _text(_MARGIN, top + 16, name)
        for role in _ROLES:
            width = scale * run.us_per_token_in(role)
            yield f'<rect class="{role}" x="{x:.1f}" y="{top}" width="{width:.1f}" height="{_BAR_HEIGHT}"/>'
            x += width
        yield _text(x + 8, top + 16, f"{number(run.us_per_token)} µs", "strong")
        merged = f"{median(section.measurements[name], lambda each: each.tokens_per_event):.1f}".removesuffix(".0")
        yield _text(x + 78, top + 16, f"{merged} {'token' if merged == '1' else 'tokens'} an event", "note")


def _median_run(runs: Sequence[Measurement]) -> Measurement:
    """One whole run, as the medians of its parts would not add up."""
    return sorted(runs, key=lambda run: run.us_per_token)[len(runs) // 2]


def _text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text class="{style}" x="{x:.0f}" y="{y:.0f}">{escape(content)}</text>'
