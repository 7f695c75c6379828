"""S3 servers on loopback, with dummy keys."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from ipaddress import ip_address
from pathlib import Path

from tests.support import tools
from tests.support.cli import wait_until

ACCESS_KEY = "GK0123456789abcdef01234567"
SECRET_KEY = f"{1:064d}"
BUCKET = "runs"
AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": ACCESS_KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@cache
def share_service_models():
    """Every test makes a new client, and parsing botocore's JSON anew is most of that cost."""
    from botocore import session

    session.create_loader = cache(session.create_loader)


def free_port():
    return free_ports(1)[0]


def free_ports(number):
    with ExitStack() as held:
        probes = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(number)]
        return [probe.getsockname()[1] for probe in probes]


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

        share_service_models()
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
        """Create the bucket, retrying until the server has started."""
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


@contextmanager
def minio_over_tls(folder):
    tools.need(tools.find("minio"), "MinIO")
    with minio(folder, ca_bundle=private_ca(folder / "certs")) as server:
        yield server


def private_ca(folder):
    """Writes a certificate for 127.0.0.1 and its key. Returns the CA certificate's path."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    pem, now = serialization.Encoding.PEM, datetime.now(UTC)
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    ca_name, name = (x509.Name.from_rfc4514_string(f"CN={n}") for n in ("test CA", "loopback"))

    def issue(subject, public, *extensions):
        span = (now - timedelta(days=1), now + timedelta(days=1))
        builder = x509.CertificateBuilder(
            ca_name, subject, public, x509.random_serial_number(), *span
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(pem)

    signs_certificates = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
    is_ca = x509.BasicConstraints(ca=True, path_length=0)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    folder.mkdir(parents=True)
    (folder / "ca.pem").write_bytes(issue(ca_name, ca_key.public_key(), is_ca, signs_certificates))
    (folder / "public.crt").write_bytes(issue(name, key.public_key(), loopback))
    (folder / "private.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return str(folder / "ca.pem")


@contextmanager
def seaweedfs(folder):
    parts = ("s3", "master", "volume", "filer")
    flags = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    server = Server("SeaweedFS", ports["s3.port"])
    command = [tools.need(tools.find("weed"), "SeaweedFS"), "server", f"-dir={folder}", "-s3"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=64", "-s3.port.iceberg=0"]
    command += ["-master.electionTimeout=500ms", "-master.heartbeatInterval=50ms"]
    command += [f"-{flag}={port}" for flag, port in ports.items()]
    try:
        with running(command, folder):
            server.create_bucket()
            yield server
    finally:
        for port in ports.values():  # it puts these in /tmp, whatever TMPDIR says
            for leftover in Path("/tmp").glob(f"seaweed*-{port}.sock"):
                leftover.unlink(missing_ok=True)


@contextmanager
def garage(folder):
    """It accepts create-only writes, and ignores the condition."""
    program, (port, rpc) = tools.need(tools.find("garage"), "Garage"), free_ports(2)
    server, settings = Server("Garage", port), folder / "garage.toml"
    settings.write_text(
        f"""
        metadata_dir = "{folder}/meta"
        data_dir = "{folder}/data"
        replication_factor = 1
        rpc_bind_addr = "127.0.0.1:{rpc}"
        rpc_public_addr = "127.0.0.1:{rpc}"
        rpc_secret = "{SECRET_KEY}"
        [s3_api]
        s3_region = "us-east-1"
        api_bind_addr = "127.0.0.1:{port}"
        """
    )

    def admin(*words):
        done = subprocess.run([program, "-c", settings, *words], capture_output=True, text=True)
        return done.returncode == 0 and (done.stdout or True)

    with running([program, "-c", settings, "server"], folder):
        wait_until(lambda: admin("status"))
        node = admin("node", "id", "-q").partition("@")[0]
        assert admin("layout", "assign", "-z", "z", "-c", "1G", node)
        assert admin("layout", "apply", "--version", "1")
        assert admin("key", "import", "--yes", ACCESS_KEY, SECRET_KEY)
        assert admin("key", "allow", "--create-bucket", ACCESS_KEY)
        server.create_bucket()
        yield server
