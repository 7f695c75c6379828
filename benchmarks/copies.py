"""A first copy from store to store, against `rclone copy` and then `rclone check --download`."""

import runsync
from benchmarks.rig import RUNSYNC, program, workloads
from benchmarks.transfers import medians
from tests.support.runs import add_history, small_run

_TIMES_RCLONE, _MOST_MB = 1.2, 250
_CHECKPOINTS = 500
# Between two providers there is no server-side copy, so rclone must not use one here.
_RCLONE = """
flags="--transfers 32 --checkers 32 --fast-list -q --disable copy --s3-no-check-bucket"
flags="$flags --s3-provider Minio --s3-env-auth --s3-endpoint $AWS_ENDPOINT_URL"
"$0" copy "$1" "$2" $flags && "$0" check --download "$1" "$2" $flags
"""


def copy_typical(rig, rounds):
    yield from _compare(rig, rounds, "typical, 4 snapshots", _stored(rig, "typical"))


def copy_session(rig, rounds):
    url = _stored(rig, "session")
    yield from _compare(rig, rounds, "session, 4 snapshots", url)
    (password := rig.folder / "work/password").write_text("a few plain words\n")
    command = [RUNSYNC, "copy", url, rig.server.new_url(), "--new-password-file", password]
    rekeyed = rig.measure(command, "link")
    yield "The same under a new key", rekeyed.seconds, "s", None
    yield "Its peak memory", rekeyed.peak_mb, "MB", _MOST_MB


def copy_history(rig, rounds):
    rig.clear()
    run, url = small_run(rig.folder / "work/run"), rig.server.new_url()
    for _ in range(_CHECKPOINTS):
        add_history(run)
        runsync.push(run, url)
    yield from _compare(rig, rounds, f"{_CHECKPOINTS} small snapshots", url)


def _stored(rig, shape):
    run, url = rig.fresh_run(shape), rig.server.new_url()
    for number in range(4):
        if number:
            workloads("step", run)
        rig.measure([RUNSYNC, "push", run, url])
    return url


def _compare(rig, rounds, what, url):
    own, peer = [], []
    for _ in range(rounds):
        own.append(rig.measure([RUNSYNC, "copy", url, dest := rig.server.new_url()], "link"))
        places = (each.replace("s3://", ":s3:") for each in (url, rig.server.new_url()))
        peer.append(rig.measure(["sh", "-c", _RCLONE, program("rclone"), *places], "link"))
    rig.measure([RUNSYNC, "scrub", dest])
    own, peer = medians(own), medians(peer)
    yield f"`rclone copy` and `check --download` of {what}, link", peer.seconds, "s", None
    yield f"`copy` of {what}, link", own.seconds, "s", _TIMES_RCLONE * peer.seconds
    yield "Its peak memory", own.peak_mb, "MB", _MOST_MB
