"""How long a cluster is left alone after a query has failed."""

import random
import time

from airflow_hpc_provider._core.model.faults import AccessDenied, CredentialExpired

#: Seconds without a login after one was rejected, since sites lock an account that keeps trying.
AFTER_DENIAL = 600
_LONGEST = 60


class Backoff:
    def __init__(self, floor: float) -> None:
        self._floor, self._failures = floor, 0
        self._denial: AccessDenied | None = None
        #: No query is made before this time.
        self.until = 0.0

    def denial(self) -> AccessDenied | None:
        """The error to give without trying a login. A changed credential ends the wait at once."""
        if self._denial and not self._denial.stands():
            self._denial, self.until = None, 0
        return AccessDenied(str(self._denial)) if self._denial and time.time() < self.until else None

    def failed(self, error: Exception) -> None:
        self._failures = 0 if isinstance(error, CredentialExpired) else self._failures + 1
        self._denial = error if isinstance(error, AccessDenied) else None
        pause = min(self._floor * 1.5 ** min(self._failures, 30), _LONGEST) * random.uniform(0.8, 1)
        self.until = time.time() + (AFTER_DENIAL if self._denial else pause)

    def succeeded(self) -> None:
        self._failures, self.until, self._denial = 0, 0, None
