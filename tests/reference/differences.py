"""The features of a slice's differences from its neighbours, for one cell and from their definition."""

import numpy as np


def compute_cell_features(before, centre, after, top, left, size):
    """Return the features of the square of `size` pixels at (`top`, `left`), which touches no edge of the slices."""
    pixels = [(y, x) for y in range(top, top + size) for x in range(left, left + size)]
    dy = np.array([centre[y + 1, x] - centre[y - 1, x] for y, x in pixels])
    dx = np.array([centre[y, x + 1] - centre[y, x - 1] for y, x in pixels])
    planar_energy = np.mean((dy / 2) ** 2 + (dx / 2) ** 2) + 1
    means, energies, tilt = [], [], np.zeros(2)
    for sign, neighbour in ((1, before), (-1, after)):
        dz = np.array([neighbour[pixel] - centre[pixel] for pixel in pixels])
        means.append(dz.mean())
        energies.append(np.mean(dz**2) + 1)
        tilt += sign * np.array([np.mean(dz * dy), np.mean(dz * dx)]) / (np.mean(dz**2) + planar_energy)
    roots = [8 * (energy / divisor) ** (1 / 8) for divisor in (1, planar_energy) for energy in sorted(energies)]
    return [*sorted(means), *roots, *tilt, np.hypot(*tilt)]
