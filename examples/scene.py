"""Draws the demo's scene: a sailing boat at sunset."""

from __future__ import annotations

from PIL import Image, ImageDraw, ImageOps

SIZE = (72, 48)
"""Each pixel is a token of the VAE's attention, so a CPU needs it small."""


def _gradient(size: tuple[int, int], top: str, bottom: str) -> Image.Image:
    return ImageOps.colorize(Image.linear_gradient("L").resize(size), top, bottom)


def draw() -> Image.Image:
    canvas = _gradient((720, 480), "#10184a", "#ff7a3c")
    pen = ImageDraw.Draw(canvas)
    pen.ellipse((450, 90, 630, 270), "#ffe27a")
    pen.polygon([(380, 340), (500, 230), (570, 290), (650, 210), (720, 270), (720, 340)], "#2a1c45")
    canvas.paste(_gradient((720, 140), "#14508c", "#061a38"), (0, 340))
    for top, half in ((360, 70), (390, 45), (420, 20)):
        pen.rectangle((540 - half, top, 540 + half, top + 9), "#ffc266")
    pen.polygon([(220, 40), (220, 339), (370, 339)], "#ffffff")
    pen.polygon([(199, 100), (199, 339), (70, 339)], "#f3e3cc")
    pen.polygon([(60, 360), (380, 360), (325, 419), (110, 419)], "#d8322e")
    return canvas.resize(SIZE, Image.Resampling.BOX)
