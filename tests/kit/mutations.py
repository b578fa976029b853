"""Seeded damage to a file, and how a batch of such files must end."""

import random


def mutated(data, seed):
    chance, data = random.Random(seed), bytearray(data)
    busy = [i for i, byte in enumerate(data) if byte]  # HDF5 is mostly unused room
    if chance.random() < 0.05:
        return data[: chance.randrange(len(data))]
    for _ in range(chance.choice([1, 1, 2, 8])):
        at = min(len(data) - 1, chance.choice(busy) + chance.choice([0, 0, 1, 3, 7]))
        data[at] = chance.choice([0, 0xFF, data[at] ^ 1 << chance.randrange(8), chance.randrange(256)])
    return data


def check_clean(report, count):
    assert len(report.results) == count
    assert not [(result.source, result.reason) for result in report.failures if result.reason.startswith("unexpected")]
    assert all("\n" not in result.reason for result in report.failures)
    assert 0 < len(report.failures) < count
