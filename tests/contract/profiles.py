"""Leaves cases of the contract out, each as a skip with its reason."""

import functools
import os

import pytest


def only(*words):
    """Run the class's tests whose names hold one of `words`; with HPC_ALL_PROFILES set, run them all."""

    def narrow(cls):
        kept = _named(cls, words)
        if not os.environ.get("HPC_ALL_PROFILES"):
            _skip(cls, _named(cls, ["test_"]) - kept, "run on the main profile; HPC_ALL_PROFILES=1 runs it here too")
        return cls

    return narrow


def cannot(reason, *words):
    """The scheduler cannot run the class's tests whose names hold one of `words`."""
    return lambda cls: _skip(cls, _named(cls, words), reason)


def _named(cls, words):
    names = [name for name in dir(cls) if name.startswith("test_")]
    for word in words:
        assert any(word in name for name in names), f"No test of the contract is named *{word}*"
    return {name for name in names if any(word in name for word in words)}


def _skip(cls, names, reason):
    for name in sorted(names):
        # A copy, since the mark would otherwise reach every class that inherits the test.
        copy = functools.wraps(getattr(cls, name))(lambda *_, **__: pytest.fail("It should have been skipped"))
        setattr(cls, name, pytest.mark.skip(reason=reason)(copy))
    return cls
