"""A synthetic DeepLabCut project: a fixed camera films a hand that reaches for a rod.

The hand is small and articulated, and has a look-alike that is not labelled. Two of the five points
are on the rod. A point is unlabelled where the hand or a panel hides it, and labels have noise.
"""

import csv
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

FRAME_SIZE = 832, 747
JOINTS = "wrist", "thumb_tip", "index_tip", "rod_tip", "rod_collar"
LABEL_NOISE_STD = 1.5  # in pixels, along each axis
PANEL_CORNERS = (130, 400, 290, 640), (430, 300, 462, 747)
SHOULDER, ROD_PIVOT = np.array([120.0, 230]), np.array([640.0, 700])


def make_direction(angle: float) -> np.ndarray:
    return np.array([np.cos(angle), np.sin(angle)])


def make_texture(rng: np.random.Generator, cell_sizes: tuple[int, ...]) -> np.ndarray:
    """Return noise (height, width) of about unit variance, with features of `cell_sizes` pixels."""
    grids = [rng.standard_normal(np.array(FRAME_SIZE[::-1]) // size + 1) for size in cell_sizes]
    layers = [Image.fromarray(grid.astype(np.float32)).resize(FRAME_SIZE) for grid in grids]
    return np.sum(layers, axis=0) / len(layers) ** 0.5


def draw_capsule(
    image: Image.Image, start: np.ndarray, end: np.ndarray, radius: float, grey: float
) -> None:
    """Draw a line with round ends, shaded like a cylinder."""
    draw = ImageDraw.Draw(image)
    for fraction in (1, 0.8, 0.55, 0.3):
        fill = int(grey * (1.2 - 0.5 * fraction**2))
        draw.line([*start, *end], fill, round(2 * radius * fraction))
        for point in (start, end):
            draw.ellipse([*(point - radius * fraction), *(point + radius * fraction)], fill)


def draw_background() -> Image.Image:
    rng = np.random.default_rng(0)
    image = Image.fromarray((70 + 18 * make_texture(rng, (200, 40, 6))).clip(0).astype(np.uint8))
    for start in rng.uniform(0, FRAME_SIZE, (30, 2)):
        end = start + rng.uniform(0, 200) * make_direction(np.pi / 2 * rng.integers(4))
        draw_capsule(image, start, end, rng.uniform(4, 16), rng.uniform(40, 150))
    return image


def draw_hand(
    layer: Image.Image, shoulder: np.ndarray, wrist: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Draw an arm with five fingers, and return its wrist, thumb tip and index fingertip."""
    angle = np.arctan2(*(wrist - shoulder)[::-1]) + rng.normal(0, 0.45)
    size, spread, curl = rng.uniform(0.85, 1.15), rng.uniform(0.1, 0.4), rng.uniform(-0.2, 1.1)
    draw_capsule(layer, shoulder, wrist - 20 * make_direction(angle), 26, 95)
    draw_capsule(layer, wrist, wrist + 24 * size * make_direction(angle), 21 * size, 150)
    tips = []
    for offset, length in zip((2, 1, 0, -1, -2.6), (17, 22, 24, 22, 14), strict=True):
        point = wrist + 38 * size * make_direction(angle + 0.27 * offset)
        for segment in range(2):
            direction = make_direction(
                angle + spread * offset + curl * (0.5 + segment) * 0.7 + rng.normal(0, 0.12)
            )
            start, point = point, point + length * size * rng.uniform(0.7, 1) * direction
            draw_capsule(layer, start, point, 6.5 * size, rng.uniform(145, 175))
        tips.append(point)
    return [wrist, tips[-1], tips[-2]]


def draw_frame(background: Image.Image, rng: np.random.Generator) -> tuple[Image.Image, np.ndarray]:
    """Return a frame and its labels (joints, 2), which are NaN where a point is hidden."""
    rod, hands, panels = (Image.new("L", FRAME_SIZE) for _ in range(3))
    direction = make_direction(rng.uniform(-2.2, -1.5))
    rod_tip, rod_collar = (ROD_PIVOT + length * direction for length in (270, 160))
    draw_capsule(rod, ROD_PIVOT, rod_tip, 9, 140)
    draw_capsule(rod, rod_collar - 6 * direction, rod_collar + 6 * direction, 14, 110)

    shoulder = SHOULDER + rng.normal(0, 20, 2)
    draw_capsule(hands, shoulder - (150, 60), shoulder, 110, 80)
    draw_hand(hands, shoulder - (0, 50), rng.normal((330, 200), 35), rng)
    reach = min(rng.uniform(-0.1, 1.3), 1)  # from behind a panel to the rod
    wrist = (1 - reach) * np.array([200, 450]) + reach * (rod_tip - (50, 10)) + rng.normal(0, 25, 2)
    points = np.array([*draw_hand(hands, shoulder, wrist, rng), rod_tip, rod_collar])
    for corners in PANEL_CORNERS:
        ImageDraw.Draw(panels).rectangle(corners, 55, 120, 3)

    columns, rows = points.astype(int).T
    is_hidden = np.asarray(panels)[rows, columns] > 0
    is_hidden[3:] |= np.asarray(hands)[rows, columns][3:] > 0
    is_hidden |= rng.random(len(JOINTS)) < 0.1  # skipped by the labeller
    points += rng.normal(0, LABEL_NOISE_STD, points.shape)

    pixels = np.asarray(background, np.float32)
    fur = 1 + 0.15 * make_texture(rng, (24, 5))
    for layer, gain, blur_radius in ((rod, 1, 1), (hands, fur, rng.uniform(1, 4)), (panels, 1, 1)):
        blur = ImageFilter.GaussianBlur(blur_radius)
        opacity = np.asarray(layer.point(lambda grey: 255 * (grey > 0)).filter(blur)) / 255
        pixels = (1 - opacity) * pixels + gain * np.asarray(layer.filter(blur))
    pixels = pixels * rng.uniform(0.8, 1.2) + rng.normal(0, 4, pixels.shape)
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    return image, np.where(is_hidden[:, None], np.nan, points)


def write_project(directory: Path, frame_count: int, seed: int) -> Path:
    """Write a project of `frame_count` frames in `directory`, unless it exists, and return that."""
    frame_directory = directory / "labeled-data" / f"synthetic{seed}"
    if (table_path := frame_directory / "CollectedData_synthetic.csv").exists():
        return directory
    frame_directory.mkdir(parents=True, exist_ok=True)
    rng, background = np.random.default_rng(seed), draw_background()
    rows = [
        ["scorer", *["synthetic"] * 2 * len(JOINTS)],
        ["bodyparts", *np.repeat(JOINTS, 2)],
        ["coords", *"xy" * len(JOINTS)],
    ]
    for index in range(frame_count):
        image, points = draw_frame(background, rng)
        image.save(path := frame_directory / f"img{index:03}.png", compress_level=1)
        rows.append([path.relative_to(directory).as_posix(), *points.round(2).ravel()])
    with table_path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return directory
