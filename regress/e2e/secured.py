"""Certificates, and servers that demand them."""

import os
import shutil
from pathlib import Path

from harness import Kafka, Postgres
from harness.ports import HOST
from harness.process import run, unprivileged_user

USER = "outbox-shipper"
PASSWORD = "kafka;secret#1"
MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")


class Authority:
    """A certificate authority whose files are in `directory`."""

    def __init__(self, directory: Path, name: str = "authority") -> None:
        self._directory = directory
        self.certificate, self._key = self._request(name)

    def issue(self, name: str) -> tuple[Path, Path]:
        """A certificate for the loopback address, and its key."""
        extensions = ["-addext", f"subjectAltName=IP:{HOST}", "-addext", "basicConstraints=CA:FALSE"]
        return self._request(name, "-CA", self.certificate, "-CAkey", self._key, *extensions)

    def _request(self, name: str, *options: str | Path) -> tuple[Path, Path]:
        certificate, key = self._directory / f"{name}.pem", self._directory / f"{name}.key"
        new_key: list[str | Path] = ["-newkey", "rsa:2048", "-noenc", "-keyout", key]
        run(["openssl", "req", "-x509", "-subj", f"/CN={name}", *new_key, "-out", certificate, *options])
        return certificate, key


def secure_kafka(authority: Authority) -> Kafka:
    """Denies whatever no ACL allows. Its listeners are TLS, MUTUAL and SASL; "shop" is a second PLAIN user."""
    certificate, key = authority.issue("broker")
    modules = "org.apache.kafka.common.security"
    plain = f'{modules}.plain.PlainLoginModule required user_{USER}="{PASSWORD}" user_shop="{PASSWORD}";'
    scram = f"{modules}.scram.ScramLoginModule required;"
    unsigned = f'{modules}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'
    return Kafka(
        authorizer=True,
        listeners={"TLS": "SSL", "MUTUAL": "SSL", "SASL": "SASL_SSL"},
        properties={
            "allow.everyone.if.no.acl.found": "false",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.key": key.read_text(),
            "ssl.keystore.certificate.chain": certificate.read_text(),
            "ssl.truststore.type": "PEM",
            "ssl.truststore.certificates": authority.certificate.read_text(),
            "listener.name.mutual.ssl.client.auth": "required",
            "listener.name.sasl.sasl.enabled.mechanisms": ",".join([*MECHANISMS, "OAUTHBEARER"]),
            "listener.name.sasl.oauthbearer.sasl.jaas.config": unsigned,
            "listener.name.sasl.plain.sasl.jaas.config": plain,
            "listener.name.sasl.scram-sha-256.sasl.jaas.config": scram,
            "listener.name.sasl.scram-sha-512.sasl.jaas.config": scram,
        },
        format_arguments=[f"--add-scram={name}=[name={USER},password={PASSWORD}]" for name in MECHANISMS[1:]],
    )


def sasl_login(certificate: Path, password_file: Path, mechanism: str = "PLAIN") -> dict[str, str]:
    """The shipper's environment for the SASL listener."""
    return {
        "OUTBOX_KAFKA_SECURITY_PROTOCOL": "SASL_SSL",
        "OUTBOX_KAFKA_SSL_CA_LOCATION": str(certificate),
        "OUTBOX_KAFKA_SASL_MECHANISM": mechanism,
        "OUTBOX_KAFKA_SASL_USERNAME": USER,
        "OUTBOX_KAFKA_SASL_PASSWORD_FILE": str(password_file),
    }


def demand_tls_and_scram(postgres: Postgres, authority: Authority) -> None:
    """Of every role but the superuser."""
    owner = unprivileged_user()
    for source, name in zip(authority.issue("postgres"), ("server.crt", "server.key"), strict=True):
        os.chown(shutil.copy(source, postgres.data / name), owner.pw_uid, owner.pw_gid)
    rules = f"host all postgres {HOST}/32 trust\nhostssl all all {HOST}/32 scram-sha-256\n"
    (postgres.data / "pg_hba.conf").write_text(rules)
    postgres.configure({"ssl": "on"})


def rotate(path: Path, text: str) -> Path:
    """Replaces a secret file in one step, as Kubernetes does."""
    fresh = path.with_suffix(".new")
    fresh.write_text(text)
    fresh.chmod(0o600)
    return fresh.replace(path)
