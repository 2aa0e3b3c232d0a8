"""The diagrams in docs/design.md are made from the machines' tables: `python -m tests.unit.test_diagrams`."""

import re
from collections import defaultdict
from pathlib import Path

from segue_fleet.ownership.acquire import Acquire
from segue_fleet.ownership.own import Own
from segue_fleet.ownership.steer import Steer

PAGE = Path(__file__).parents[2] / "docs" / "design.md"


def diagram(kind):
    arrows = defaultdict(dict)
    for (phase, event), row in kind.table.items():
        for effect, to in [*row.choices.items(), (None, row.to)]:
            if to:
                label = event.__name__ + (f" / {effect.__name__}" if effect else "")
                arrows[phase or "any", to][label] = None
    lines = [f"[*] --> {next(iter(kind.table))[0]}"]
    lines += [f"{start} --> {to}: {', '.join(labels)}" for (start, to), labels in arrows.items()]
    return "".join(f"    {line}\n" for line in lines)


def redrawn(text):
    for kind in (Acquire, Own, Steer):
        mark = f"    %% Made from {kind.__name__}.table\n"
        text, count = re.subn(f"{re.escape(mark)}[^`]*", mark + diagram(kind), text)
        assert count == 1, f"the page needs one diagram of {kind.__name__}"
    return text


def test_the_diagrams_show_the_tables():
    text = PAGE.read_text()
    assert text == redrawn(text), "draw them again with: python -m tests.unit.test_diagrams"


if __name__ == "__main__":
    PAGE.write_text(redrawn(PAGE.read_text()))
