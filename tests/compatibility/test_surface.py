import re

from tests.compatibility.surface import promised, surface


def test_nothing_that_was_promised_has_changed():
    # An argument that had to be given still can be.
    now = surface()
    assert sorted(promised() - now - {re.sub(r" = .*\)", ")", line) for line in now}) == []


def test_nothing_has_become_public_unnoticed():
    assert sorted(surface() - promised()) == [], "If these are meant, run: python -m tests.compatibility.surface"
