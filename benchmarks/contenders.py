"""The command lines that are timed. `place` is `bucket/path`."""

from benchmarks.rig import RUNSYNC, program


class Runsync:
    name = "runsync"

    def __init__(self, endpoint, place):
        self.endpoint, self.place, self.url = endpoint, place, f"s3://{place}"
        self.environment, self.source = {}, None

    def prepare(self):
        """The setup command to run before the timed ones, or None."""

    def push(self, run):
        return [RUNSYNC, "push", run, self.url]

    def pull(self, target):
        return [RUNSYNC, "pull", self.url, target]


class S5cmd(Runsync):
    name = "s5cmd"

    def push(self, run):
        return self._command("sync", f"{run}/", f"{self.url}/")

    def pull(self, target):
        return self._command("cp", f"{self.url}/*", f"{target}/")

    def _command(self, *words):
        return [program("s5cmd"), "--endpoint-url", self.endpoint, "--log", "error", *words]


class Rclone(Runsync):
    name = "rclone"

    def push(self, run):
        return self._sync(run, f":s3:{self.place}")

    def pull(self, target):
        return self._sync(f":s3:{self.place}", target)

    def _sync(self, source, target):
        tuning = ["--transfers", "32", "--checkers", "32", "--fast-list", "-q"]
        store = ["--s3-provider", "Minio", "--s3-env-auth", "--s3-endpoint", self.endpoint]
        return [program("rclone"), "sync", source, target, *tuning, *store]


class Restic(Runsync):
    name = "restic"

    def prepare(self):
        self.environment = {
            "RESTIC_REPOSITORY": f"s3:{self.endpoint}/{self.place}",
            "RESTIC_PASSWORD": "benchmark",
        }
        return [program("restic"), "init", "-q"]

    def push(self, run):
        self.source = run
        return [program("restic"), "backup", "-q", run]

    def pull(self, target):
        return [program("restic"), "restore", "-q", f"latest:{self.source}", "--target", target]


CONTENDERS = {kind.name: kind for kind in (Runsync, S5cmd, Rclone, Restic)}
