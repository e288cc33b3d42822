"""Builds a covering array: a few cases that together hold every allowed pair of settings."""

from collections import defaultdict
from itertools import combinations


class Space:
    """A setting is a (name, value) pair, and a case is a frozenset of settings with different names.

    No case holds all of a set in `forbidden`. `needs` maps a setting to lists of settings, of each of which a case with
    it holds one. Every case also holds one of each list in `always`.
    """

    def __init__(self, settings, forbidden, needs, always):
        self.settings, self._needs, self._always, self._forbidden = settings, needs, always, defaultdict(list)
        for group in [*forbidden, *({a, b} for a, b in combinations(settings, 2) if a[0] == b[0])]:
            for setting in group:
                self._forbidden[setting].append(set(group) - {setting})

    def _admits(self, case, setting):
        return not any(others <= case for others in self._forbidden[setting])

    def completed(self, case, avoiding=()):
        """Adds what the case needs, or returns None if that is impossible."""
        lists = [*(choices for setting in sorted(case) for choices in self._needs.get(setting, ())), *self._always]
        if (unmet := next((choices for choices in lists if case.isdisjoint(choices)), None)) is None:
            return case
        larger = (case | {x} for x in unmet if x not in avoiding and self._admits(case, x))
        return next(filter(None, (self.completed(x, avoiding) for x in larger)), None)

    def _can_join(self, case, setting):
        return self._admits(case, setting) and self.completed(case | {setting})

    def covering_cases(self):
        """Starts each case from a pair that is still missing, and greedily adds what covers most further ones."""
        missing = {a: set() for a in self.settings}
        for a, b in combinations(self.settings, 2):
            if self._can_join(frozenset({a}), b):
                missing[a].add(b)
                missing[b].add(a)
        while missing[first := max(self.settings, key=lambda x: len(missing[x]))]:
            case, left = frozenset({first}), [x for x in self.settings if x != first]
            while left:
                left.remove(best := max(left, key=lambda x: (len(missing[x] & case), len(missing[x]))))
                if missing[best] & case and self._can_join(case, best):
                    case |= {best}
            for setting in (case := self.completed(case)):
                missing[setting] -= case
            yield case
