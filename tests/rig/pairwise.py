"""Thins a product of layouts and other parameters for `make test`. `make test-all` runs it all."""

import itertools
import random

from tests.rig.runs import Layout


def _pairs(case):
    """Each value alone, and each pair of the factors by which two layouts, or engines, differ."""
    layouts = {name: one for name, one in case.items() if isinstance(one, Layout)}
    found = {(name, str(value)) for name, value in case.items()}
    for (_, one), (_, other) in itertools.combinations(layouts.items(), 2):
        found |= {("ranks", one.ranks, other.ranks), ("stages", one.stage, other.stage)}
    for layout, name in itertools.product(layouts.values(), case.keys() - layouts.keys()):
        found.add((name, str(case[name]), layout.stage > 0))
    return found


def redundant(items):
    """Yield the cases of layout tests whose values and pairs the other cases cover."""
    tests = {}
    for item in items:
        case = getattr(getattr(item, "callspec", None), "params", {})
        has_layout = any(isinstance(one, Layout) for one in case.values())
        if has_layout and not item.get_closest_marker("slow"):
            tests.setdefault((item.path.name, item.originalname), {})[item] = _pairs(case)
    for name, cases in tests.items():
        left, covered = list(cases), set()
        random.Random(str(name)).shuffle(left)  # so that each test takes other combinations
        while (
            left and cases[best := max(left, key=lambda one: len(cases[one] - covered))] - covered
        ):
            covered |= cases[best]
            left.remove(best)
        yield from left
