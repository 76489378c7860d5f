"""The panel beside a picture: what is shown, when, and the errors so far."""

from collections import Counter

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from scatr.viz import style
from scatr.viz.pen import Pen, font
from scatr.viz.story import ARROW_SECONDS, TRAIL_SECONDS, Story

WIDTH = 240  # pixels, like all below
MARGIN, ROW, FIRST_ROW = 18, 30, 130
TEXT_LEFT = 58
MAX_CLASSES = 12  # counted at the foot
_BOX = np.array([13 - 6j, -13 - 6j, -13 + 6j, 13 + 6j])
_ERRORS = (
    ("Miss", style.MISS, Pen.miss),
    ("False track", style.FALSE_TRACK, Pen.false_track),
    ("ID switch", style.SWITCH, Pen.switch),
)


class Legend:
    def __init__(self, story: Story, height: int, from_above: bool) -> None:
        self._story = story
        self._texts: list[str] = []
        pen = Pen(Image.new("RGB", (WIDTH, height), style.PANEL))
        self._draw_key(pen, from_above)
        self._errors_top = FIRST_ROW + ROW * (len(self._texts) + 1)
        self._counts = np.array(
            [(len(m.misses), len(m.false_tracks), len(m.switches)) for m in story.matches or ()]
        )
        if story.matches:
            for row, (_, _, mark) in enumerate(_ERRORS):
                mark(pen, complex(MARGIN + 14, self._errors_top + ROW * row))
        self._panel = pen.finished()
        self._write_fixed_text(ImageDraw.Draw(self._panel))

    def beside(self, view: Image.Image, frame: int) -> Image.Image:
        story, panel = self._story, self._panel.copy()
        draw = ImageDraw.Draw(panel)
        draw.text((MARGIN, 50), f"frame {frame}  ·  {story.seconds(frame):.1f} s", style.FAINT_TEXT, font(13))
        draw.rectangle(
            (MARGIN, 76, MARGIN + (WIDTH - 2 * MARGIN) * (frame + 1) / len(story.scene), 78), style.FAINT_TEXT
        )
        draw.text((MARGIN, 88), f"{len(story.tracks[frame])} {story.subject}", style.TEXT, font(13))
        if story.matches:
            so_far = self._counts[: frame + 1].sum(axis=0)
            for row, (_, colour, _) in enumerate(_ERRORS):
                y = self._errors_top + ROW * row
                draw.text((WIDTH - MARGIN - 46, y), str(self._counts[frame, row]), colour, font(13), "rm")
                draw.text((WIDTH - MARGIN, y), str(so_far[row]), style.FAINT_TEXT, font(13), "rm")
        commonest = Counter(story.tracks[frame].classes.tolist()).most_common(MAX_CLASSES)
        for row, (name, count) in enumerate(sorted(commonest, reverse=True)):
            y = panel.height - MARGIN - 20 * row
            draw.text((MARGIN, y), _fitted(name, font(12), WIDTH - 80), style.FAINT_TEXT, font(12), "ls")
            draw.text((WIDTH - MARGIN, y), str(count), style.TEXT, font(12), "rs")
        picture = Image.new("RGB", (view.width + WIDTH, view.height))
        picture.paste(view)
        picture.paste(panel, (view.width, 0))
        return picture

    def _next_row(self, text: str) -> complex:
        """Where the new row's symbol goes."""
        self._texts.append(text)
        return complex(MARGIN + 14, FIRST_ROW + ROW * (len(self._texts) - 1))

    def _draw_key(self, pen: Pen, from_above: bool) -> None:
        story, colour = self._story, style.ID_COLOURS[1]
        has_ids = story.subject != "detections"
        name = story.subject.removesuffix("s").capitalize()
        pen.box(self._next_row(f"{name}, by {'ID' if has_ids else 'class'}") + _BOX, colour)
        if has_ids and from_above:
            pen.trail(self._next_row(f"The last {TRAIL_SECONDS:g} s") + np.linspace(-13, 13, 6), colour)
        if from_above:
            at = self._next_row(f"Velocity, {ARROW_SECONDS:g} s ahead")
            pen.arrow(at - 13, at + 13, colour)
        if story.labels is not None:
            pen.outline(self._next_row("Label") + _BOX, style.LABEL)
        if from_above:
            pen.sensor(self._next_row("Sensor"))

    def _write_fixed_text(self, draw: ImageDraw.ImageDraw) -> None:
        story, title = self._story, _fitted(self._story.scene.name, font(17, bold=True), WIDTH - 2 * MARGIN)
        draw.text((MARGIN, 22), title, style.TEXT, font(17, bold=True))
        draw.rectangle((MARGIN, 76, WIDTH - MARGIN, 78), style.RING)
        if story.min_score > 0:
            draw.text((WIDTH - MARGIN, 88), f"score ≥ {story.min_score:g}", style.FAINT_TEXT, font(13), "ra")
        for row, text in enumerate(self._texts):
            draw.text((TEXT_LEFT, FIRST_ROW + ROW * row), text, style.TEXT, font(13), "lm")
        if story.matches:
            for right, text in ((WIDTH - MARGIN - 46, "now"), (WIDTH - MARGIN, "so far")):
                draw.text((right, self._errors_top - 24), text, style.FAINT_TEXT, font(11), "rm")
            for row, (text, _, _) in enumerate(_ERRORS):
                draw.text((TEXT_LEFT, self._errors_top + ROW * row), text, style.TEXT, font(13), "lm")


def _fitted(text: str, face: ImageFont.FreeTypeFont, width: int) -> str:
    """One line, shortened from the front: names differ most at their ends."""
    text = " ".join(text.split())[-width:]
    while face.getlength(text) > width:
        text = "…" + text[2:]
    return text
