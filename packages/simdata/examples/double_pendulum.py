"""simdata generate double_pendulum.py --out data/double"""

import numpy as np

from simdata import Body, Disc, Line, Motion, Prop, Range, Scene, System, integrate


class DoublePendulum(System):
    """Two equal bobs on rods of length 1."""

    name = "double-pendulum"
    ranges = {
        "gravity": Range(2, 6, ood=(6, 10)),
        "upper": Range(-2.5, 2.5),
        "lower": Range(-2.5, 2.5),
    }
    state_names = ("upper", "lower", "upper_rate", "lower_rate")

    def simulate(self, trial):
        g = trial.parameters["gravity"]

        def acceleration(angle, rate):
            sin, cos = np.sin(angle[0] - angle[1]), np.cos(angle[0] - angle[1])
            torque = [-sin, sin] * rate[::-1] ** 2 - [2 * g, g] * np.sin(angle)
            return np.linalg.solve([[2, cos], [cos, 1]], torque)

        start = np.array([trial.parameters["upper"], trial.parameters["lower"]])
        timing = {"frames": trial.frames, "frame_interval": self.frame_interval}
        angle, rate = integrate(acceleration, start, np.zeros(2), **timing)
        coupling = rate.prod(axis=1) * np.cos(angle[:, 0] - angle[:, 1])
        energy = rate**2 @ [1, 0.5] + coupling + (1 - np.cos(angle)) @ [2 * g, g]
        return Motion(np.hstack([angle, rate]), errors={"energy": np.ptp(energy) / energy[0]})

    def scene(self, parameters, motion):
        angle, rate = motion.state[:, :2].T, motion.state[:, 2:].T
        bobs = np.cumsum(np.stack([np.sin(angle), -np.cos(angle)], axis=-1), axis=0)
        speeds = np.cumsum(np.stack([rate * np.cos(angle), rate * np.sin(angle)], axis=-1), axis=0)
        rods = [Prop(Line((0, 0), bobs[0], 0.05)), Prop(Line(bobs[0], bobs[1], 0.05))]
        return Scene(rods + [Body(Disc(bobs[k], 0.2), speeds[k]) for k in (0, 1)], side=4.6)
