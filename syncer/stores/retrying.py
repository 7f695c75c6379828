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
    """By default, a refused connection fails in about 8 s, and a silent server in under 50 s."""

    attempts: int = 7
    first_pause: float = 0.15
    call_seconds: float = 12.0
    # A transfer slower than this counts as stuck. It is low because transfers share the network.
    slowest_bytes_per_second: int = 16_000
    # No retry starts once the store has completed nothing for this long.
    silence_seconds: float = 30.0

    def deadline(self, size: int) -> float:
        return self.call_seconds + size / self.slowest_bytes_per_second


class TransientError(Exception):
    """A failure that may not happen again, so the call is worth retrying."""


class Retrier:
    def __init__(self, retry_policy: RetryPolicy) -> None:
        self.retry_policy = retry_policy
        self.last_success = 0.0

    def run(self, attempt: Callable[[], Answer], describe: Callable[[], str]) -> Answer:
        policy, started, tries = self.retry_policy, time.monotonic(), 0
        while True:
            tries += 1
            try:
                answer = attempt()
            except TransientError as error:
                silent_for = time.monotonic() - max(started, self.last_success)
                if tries >= policy.attempts or silent_for > policy.silence_seconds:
                    raise UnavailableError(
                        f"{describe()}: {error} (tried {tries} times)",
                        "Check the endpoint and the network, then run the command again; "
                        "a push reuses what it had sent.",
                    ) from error
                time.sleep(policy.first_pause * 2 ** (tries - 1) * random.uniform(0.6, 1))
            else:
                self.last_success = time.monotonic()
                return answer
