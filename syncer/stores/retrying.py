"""How long a remote call may take, and how often it is tried."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from manifests.base.errors import UnavailableError

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class RetryPolicy:
    """A refusing endpoint fails in about 8 s, and a silent one in under 50 s."""

    attempts: int = 7
    first_pause: float = 0.15
    call_seconds: float = 12.0
    # Slower than this, one transfer counts as stuck. Several share the line.
    slowest_bytes_per_second: int = 16_000
    # No retry starts once the store has completed nothing for this long.
    silence_seconds: float = 30.0

    def deadline(self, size: int) -> float:
        return self.call_seconds + size / self.slowest_bytes_per_second


class TransientError(Exception):
    """A fault that another try may not meet."""


class Retrier:
    def __init__(self, retry_policy: RetryPolicy) -> None:
        self.retry_policy = retry_policy
        self.last_success = 0.0

    def run(self, attempt: Callable[[], Answer], describe: Callable[[], str]) -> Answer:
        started, tries = time.monotonic(), 0
        while True:
            tries += 1
            try:
                answer = attempt()
            except TransientError as error:
                silent_for = time.monotonic() - max(started, self.last_success)
                if (
                    tries >= self.retry_policy.attempts
                    or silent_for > self.retry_policy.silence_seconds
                ):
                    raise UnavailableError(
                        f"{describe()}: {error} (tried {tries} times)",
                        "Check the endpoint and the network, then run the command again; "
                        "a push reuses what it had sent.",
                    ) from error
                time.sleep(
                    self.retry_policy.first_pause * 2 ** (tries - 1) * random.uniform(0.6, 1)
                )
            else:
                self.last_success = time.monotonic()
                return answer
