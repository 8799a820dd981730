"""The usual way to make these clips: `solve_ivp` a clip, and supersampled Pillow a frame."""

import numpy as np
from PIL import Image, ImageDraw
from scipy.integrate import solve_ivp

SIZE, FINE, FRAMES = 128, 4, 100
ACCURACY = {"rtol": 1e-7, "atol": 1e-9}


def film(side, centre, draw_frame):
    scale = SIZE * FINE / side

    def place(x, y):
        return (x - centre[0] + side / 2) * scale, (centre[1] + side / 2 - y) * scale

    frames = []
    for time in range(FRAMES):
        image = Image.new("L", (SIZE * FINE, SIZE * FINE))
        draw = ImageDraw.Draw(image)

        def disc(x, y, r, level, draw=draw):
            draw.ellipse([place(x - r, y + r), place(x + r, y - r)], fill=level)

        def line(points, width, draw=draw):
            draw.line([place(*point) for point in points], fill=102, width=round(width * scale))

        draw_frame(time, disc, line)
        frames.append(np.asarray(image.resize((SIZE, SIZE), Image.Resampling.LANCZOS)))
    return np.array(frames)[:, None]


def solved(law, start, interval):
    times = np.arange(FRAMES) * interval
    return solve_ivp(law, times[[0, -1]], start, t_eval=times, **ACCURACY).y


def pendulum(p, interval):
    stiffness = p["gravity"] / p["length"]
    angle = solved(lambda t, y: [y[1], -stiffness * np.sin(y[0])], [p["angle"], 0], interval)[0]
    x, y = p["length"] * np.sin(angle), -p["length"] * np.cos(angle)

    def draw(t, disc, line):
        line([(0, 0), (x[t], y[t])], 0.03)
        disc(x[t], y[t], p["radius"], 255)

    return film(2.4, (0, 0), draw)


def moon(p, interval):
    speed, angle = p["speed"] * np.sqrt(p["mass"] / p["distance"]), p["angle"]
    start = [p["distance"] * np.cos(angle), p["distance"] * np.sin(angle)]
    start += [-speed * np.sin(angle), speed * np.cos(angle)]
    x, y, _, _ = solved(
        lambda t, s: [*s[2:], *(-p["mass"] * s[:2] / np.hypot(*s[:2]) ** 3)], start, interval
    )

    def draw(t, disc, line):
        disc(0, 0, p["planet_radius"], 128)
        disc(x[t], y[t], p["moon_radius"], 255)

    return film(20, (0, 0), draw)


def roller(p, interval):
    """Held to the track: flight and landing would only make it slower."""

    def law(t, s):
        slope, bend = s[0] * (2 * s[0] ** 2 - 7) / 3, 2 * s[0] ** 2 - 7 / 3
        return [s[1], -slope * (p["gravity"] + bend * s[1] ** 2) / (1 + slope**2)]

    def height(x):
        return 3 + x * x * (x * x - 7) / 6

    x = solved(law, [p["start"], 0], interval)[0]
    track = [(u, height(u)) for u in np.linspace(-3, 3, 61).tolist()]

    def draw(t, disc, line):
        line(track, 0.1)
        disc(x[t], height(x[t]), 0.32, 255)

    return film(7.2, (0, 3.5), draw)
