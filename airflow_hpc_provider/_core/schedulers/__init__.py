"""The schedulers, all behind the protocol in ``base``."""
