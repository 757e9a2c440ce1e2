"""Bar charts as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

PANEL_WIDTH = 460
LABEL_WIDTH = 190
LONGEST_BAR = 195
ROW_HEIGHT = 22
TITLE_HEIGHT = 34
OURS, OTHERS = "#1f6fb2", "#a9b1ba"


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    text: str
    ours: bool


@dataclass(frozen=True)
class Panel:
    title: str
    bars: Sequence[Bar]

    @property
    def height(self) -> int:
        return TITLE_HEIGHT + ROW_HEIGHT * len(self.bars) + 10

    def draw(self) -> list[str]:
        """On a linear scale from zero."""
        largest = max(bar.value for bar in self.bars) or 1
        shapes = [f'<text x="12" y="24" font-weight="bold">{escape(self.title)}</text>']
        for row, bar in enumerate(self.bars):
            top = TITLE_HEIGHT + row * ROW_HEIGHT
            length = max(1, round(bar.value / largest * LONGEST_BAR))
            colour = OURS if bar.ours else OTHERS
            shapes += [
                f'<text x="{LABEL_WIDTH - 6}" y="{top + 12}" text-anchor="end">{escape(bar.label)}</text>',
                f'<rect x="{LABEL_WIDTH}" y="{top}" width="{length}" height="16" fill="{colour}"/>',
                f'<text x="{LABEL_WIDTH + length + 5}" y="{top + 12}">{escape(bar.text)}</text>',
            ]
        return shapes


def chart(panels: Sequence[Panel]) -> str:
    """Two panels a row, on white, so that it reads in a dark theme too."""
    shapes = []
    top = 0
    for first in range(0, len(panels), 2):
        row = panels[first : first + 2]
        for column, panel in enumerate(row):
            shapes += [f'<g transform="translate({column * PANEL_WIDTH} {top})">', *panel.draw(), "</g>"]
        top += max(panel.height for panel in row)
    size = f'width="{2 * PANEL_WIDTH}" height="{top}"'
    style = 'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="#1f2328"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {2 * PANEL_WIDTH} {top}" {style}>'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
