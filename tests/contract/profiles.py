"""Runs a part of the contract on a stand-in's other profiles."""

import os


def only(*words):
    """Keep the class's tests whose names hold one of `words`; with HPC_ALL_PROFILES set, keep them all."""

    def narrow(cls):
        names = [name for name in dir(cls) if name.startswith("test_")]
        for word in words:
            assert any(word in name for name in names), f"No test of the contract is named *{word}*"
        for name in names:
            if not os.environ.get("HPC_ALL_PROFILES") and not any(word in name for word in words):
                setattr(cls, name, None)
        return cls

    return narrow
