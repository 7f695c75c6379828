"""S3 servers on loopback, with dummy keys."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

from tests.support import tools

ACCESS_KEY = "GK0123456789abcdef01234567"
SECRET_KEY = f"{1:064d}"
BUCKET = "runs"
AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": ACCESS_KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class Server:
    name: str
    port: int
    ca_bundle: str | None = None

    @property
    def endpoint(self):
        return f"http{'s' if self.ca_bundle else ''}://127.0.0.1:{self.port}"

    def client(self):
        from botocore.config import Config
        from botocore.session import Session

        return Session().create_client(
            "s3",
            endpoint_url=self.endpoint,
            region_name="us-east-1",
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            verify=self.ca_bundle,
            config=Config(
                retries={"total_max_attempts": 1},
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            ),
        )

    def new_url(self):
        return f"s3://{BUCKET}/{os.urandom(6).hex()}/run"

    def create_bucket(self, seconds=90):
        """Also the wait for the server to come up."""
        client, deadline = self.client(), time.monotonic() + seconds
        while True:
            try:
                if BUCKET not in [bucket["Name"] for bucket in client.list_buckets()["Buckets"]]:
                    client.create_bucket(Bucket=BUCKET)
                return client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
            except Exception:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)


@contextmanager
def running(command, folder, **environment):
    folder.mkdir(parents=True, exist_ok=True)
    scratch = {"PATH": os.environ["PATH"], "HOME": str(folder), "TMPDIR": str(folder)}
    with (folder / "server.log").open("ab") as log:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**scratch, **AWS_ENVIRONMENT, **environment},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def minio(folder, *, port=None, ca_bundle=None, **environment):
    """With `ca_bundle`, it serves TLS from the certificate in `folder`/certs."""
    server = Server("MinIO", port or free_port(), ca_bundle)
    command = [tools.find("minio"), "server", folder / "data", "--quiet"]
    command += ["--address", f"127.0.0.1:{server.port}", "--certs-dir", folder / "certs"]
    with running(
        command,
        folder,
        MINIO_ROOT_USER=ACCESS_KEY,
        MINIO_ROOT_PASSWORD=SECRET_KEY,
        MINIO_UPDATE="off",
        MINIO_BROWSER="off",
        MINIO_CALLHOME_ENABLE="off",
        **environment,
    ):
        server.create_bucket()
        yield server


@contextmanager
def moto(folder):
    server = Server("moto", free_port())
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(server.port)]
    with running(command, folder):
        server.create_bucket()
        yield server
