"""Runs a script on a host, through ``bash -s``."""

import warnings

# asyncssh names DSA as it is imported, and cryptography's warnings of that would fill every task's log.
warnings.filterwarnings("ignore", message=".*DSA.* deprecated", module="asyncssh")
