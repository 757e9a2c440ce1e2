"""TLS, SASL and SCRAM to both servers, wrong logins, and secrets that change."""

import base64
import http.server
import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import confluent_kafka
import pytest

from harness import Pipeline, Postgres, paths, stays
from harness.ports import HOST
from manual import create_shipper_role
from secured import MECHANISMS, PASSWORD, USER, Authority, demand_tls_and_scram, rotate, sasl_login, secure_kafka

# Longer than all the retries of a poison event.
OUTLASTS_RETRIES = 3


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def kafka(authority):
    with secure_kafka(authority) as cluster:
        yield cluster


@pytest.fixture
def new_librdkafka(tmp_path):
    """An environment in which the shipper loads the Python client's librdkafka, which can do SCRAM with Kafka 4."""
    bundled = Path(confluent_kafka.__file__).parent.with_suffix(".libs")
    [library] = bundled.glob("librdkafka*")
    (tmp_path / "librdkafka.so.1").symlink_to(library)
    return {"LD_LIBRARY_PATH": f"{tmp_path}:{bundled}"}


def use_listener(pipeline, listener, principal):
    """The one ACL that the manual asks for."""
    pipeline.shipper.options["brokers"] = pipeline.kafka.address(listener)
    pipeline.kafka.add_acl(pipeline.topic, f"User:{principal}", "WRITE")


def tls(authority_certificate, certificate=None, key=None):
    env = {"OUTBOX_KAFKA_SECURITY_PROTOCOL": "SSL", "OUTBOX_KAFKA_SSL_CA_LOCATION": str(authority_certificate)}
    if certificate:
        env |= {"OUTBOX_KAFKA_SSL_CERTIFICATE_LOCATION": str(certificate), "OUTBOX_KAFKA_SSL_KEY_LOCATION": str(key)}
    return env


def assert_waits_and_resumes(pipeline, env, complaint, repair):
    """A refused login is an outage: it is explained, dead-letters nothing, and ends without a restart."""
    run = pipeline.shipper.start(env=env, until=None)
    pipeline.emit_many(range(1000))
    run.wait_until(lambda: complaint in run.log.lower(), f"{complaint!r} in the log")
    stays(lambda: run.running and not pipeline.dead_letters(), "waiting, with no dead letters", OUTLASTS_RETRIES)
    assert pipeline.records() == []

    repair()
    assert pipeline.numbers(1000) == list(range(1000))
    assert pipeline.dead_letters() == []
    return run


@pytest.mark.core
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_sasl_over_tls(pipeline, authority, tmp_path, new_librdkafka, mechanism):
    use_listener(pipeline, "SASL", USER)
    env = sasl_login(authority.certificate, rotate(tmp_path / "password", PASSWORD + "\n"), mechanism)
    env |= {} if mechanism == "PLAIN" else new_librdkafka
    check = pipeline.shipper.command("check", env=env)
    run = pipeline.shipper.start(env=env)
    pipeline.emit(1)
    assert pipeline.numbers(1) == [1]
    assert PASSWORD not in check.text + run.text


def test_check_names_a_librdkafka_too_old_for_scram(pipeline, authority, tmp_path):
    use_listener(pipeline, "SASL", USER)
    ask = "import ctypes; print(ctypes.CDLL('librdkafka.so.1').rd_kafka_version())"
    version = subprocess.check_output([sys.executable, "-c", ask], env={"LD_LIBRARY_PATH": paths.LIBRDKAFKA_DIR or ""})
    env = sasl_login(authority.certificate, rotate(tmp_path / "password", PASSWORD), "SCRAM-SHA-512")
    check = pipeline.shipper.command("check", env=env, status=None)
    assert ("2.6.1 or later" in check.text) == (int(version) < 0x020601FF)


def test_a_cloud_providers_file_for_every_client_is_accepted(pipeline, authority, tmp_path):
    use_listener(pipeline, "SASL", USER)
    file = tmp_path / "client.properties"
    file.write_text(f"""
        # For producers, consumers and admin clients
        bootstrap.servers={pipeline.shipper.options.pop("brokers")}
        security.protocol=SASL_SSL
        sasl.mechanisms=PLAIN
        sasl.username={USER}
        sasl.password={PASSWORD}
        ssl.ca.location={authority.certificate}
        session.timeout.ms=45000
        group.id=orders
        auto.offset.reset=earliest
        client.id=orders-client
        schema.registry.url=https://registry.invalid
        basic.auth.credentials.source=USER_INFO
    """)
    pipeline.shipper.command("check", "-F", str(file))
    pipeline.start("-F", str(file))
    pipeline.emit(1)
    assert pipeline.numbers(1) == [1]


@pytest.fixture
def token_endpoint():
    """Gives an unsigned token for USER to a client that knows the password."""

    def encoded(claims):
        text = json.dumps(claims)
        # librdkafka reads past a part of a token that decodes without padding, which the sanitizer would report.
        text += " " * (len(text) % 3 == 0)
        return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            known = self.headers["Authorization"] == "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
            claims = {"sub": USER, "iat": int(time.time()), "exp": int(time.time()) + 3600}
            body = json.dumps({"access_token": f"{encoded({'alg': 'none'})}.{encoded(claims)}."}).encode()
            self.send_response(200 if known else 401)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://{HOST}:{server.server_port}/token"
        server.shutdown()


def test_oauthbearer_names_what_it_lacks(pipeline, authority, token_endpoint, new_librdkafka):
    use_listener(pipeline, "SASL", USER)
    env = tls(authority.certificate) | {"OUTBOX_KAFKA_SECURITY_PROTOCOL": "SASL_SSL", "no_proxy": HOST}
    env |= {"OUTBOX_KAFKA_SASL_MECHANISM": "OAUTHBEARER"}
    remedy = {
        "sasl.oauthbearer.method": "oidc",
        "sasl.oauthbearer.token.endpoint.url": token_endpoint,
        "sasl.oauthbearer.client.id": USER,
        "sasl.oauthbearer.client.secret": PASSWORD,
    }
    for command in ("check", "run"):
        complaint = pipeline.shipper.command(command, env=env, status=2).text
        assert all(name in complaint for name in remedy)

    properties = [word for name, value in remedy.items() for word in ("-X", f"{name}={value}")]
    pipeline.shipper.start(*properties, env=env | new_librdkafka)
    pipeline.emit(1)
    assert pipeline.numbers(1) == [1]


def test_a_kubernetes_service_named_like_a_property_is_ignored(pipeline):
    use_listener(pipeline, "CLIENT", "ANONYMOUS")
    links = {"OUTBOX_KAFKA_SERVICE_HOST": HOST, "OUTBOX_KAFKA_PORT": f"tcp://{HOST}:9092"}
    pipeline.shipper.start(env=links)
    pipeline.emit(1)
    assert pipeline.numbers(1) == [1]


def test_a_wrong_password_waits_for_its_file_to_be_corrected(pipeline, authority, tmp_path):
    use_listener(pipeline, "SASL", USER)
    password = rotate(tmp_path / "password", "outdated-secret")
    env = sasl_login(authority.certificate, password)
    check = pipeline.shipper.command("check", env=env, status=1)
    assert "authentication" in check.text.lower()

    run = assert_waits_and_resumes(pipeline, env, "authentication", lambda: rotate(password, PASSWORD))
    assert "outdated-secret" not in check.text + run.text


def test_tls_trusts_only_the_given_authority(pipeline, authority, tmp_path):
    use_listener(pipeline, "TLS", "ANONYMOUS")
    trusted = Authority(tmp_path, "other").certificate
    assert_waits_and_resumes(
        pipeline, tls(trusted), "certificate", lambda: rotate(trusted, authority.certificate.read_text())
    )


def test_tls_verifies_the_brokers_name(pipeline, authority):
    use_listener(pipeline, "TLS", "ANONYMOUS")
    by_another_name = pipeline.kafka.address("TLS").replace("127.0.0.1", "localhost")
    env = tls(authority.certificate) | {"OUTBOX_KAFKA_BROKER_ADDRESS_FAMILY": "v4"}
    assert "certificate" in pipeline.shipper.command("check", "--brokers", by_another_name, env=env, status=1).text


def test_mutual_tls_with_a_certificate_that_is_replaced(pipeline, authority, tmp_path):
    use_listener(pipeline, "MUTUAL", f"CN={USER}")
    files = Authority(tmp_path, "other").issue(USER)

    def renew():
        for path, renewed in zip(files, authority.issue(USER), strict=True):
            rotate(path, renewed.read_text())

    assert_waits_and_resumes(pipeline, tls(authority.certificate, *files), "ssl", renew)


def test_only_the_shippers_principal_may_write_the_topic(pipeline, kafka, authority, tmp_path):
    use_listener(pipeline, "SASL", USER)
    as_shop = {"security.protocol": "SASL_SSL", "sasl.username": "shop", "sasl.password": PASSWORD}
    producer = confluent_kafka.Producer(
        kafka.client_config
        | as_shop
        | {"bootstrap.servers": kafka.address("SASL"), "ssl.ca.location": str(authority.certificate)}
    )
    verdicts = []
    producer.produce(pipeline.topic, b"{}", on_delivery=lambda error, _: verdicts.append(error.name()))
    producer.flush(60)
    assert verdicts == ["TOPIC_AUTHORIZATION_FAILED"]

    env = sasl_login(authority.certificate, rotate(tmp_path / "password", PASSWORD))
    check = pipeline.shipper.command("check", env=env | {"OUTBOX_KAFKA_SASL_USERNAME": "shop"}, status=1)
    assert "write" in check.text.lower()


@pytest.mark.parametrize("secret", ["dsn file", "password file"])
def test_tls_and_scram_to_postgres_with_a_rotated_password(kafka, authority, tmp_path, secret):
    with Postgres() as postgres, Pipeline(postgres.create_database(), kafka) as pipeline:
        database = pipeline.database
        demand_tls_and_scram(postgres, authority)
        role = create_shipper_role(database, "The shipper owns the outbox")
        use_listener(pipeline, "CLIENT", "ANONYMOUS")
        del pipeline.shipper.options["dsn"]
        dsn = database.dsn(
            user=role, sslmode="verify-full", sslrootcert=str(authority.certificate), channel_binding="require"
        )

        def provide(password):
            if secret == "dsn file":
                return {"OUTBOX_DSN_FILE": str(rotate(tmp_path / "dsn", f"{dsn} password={password}\n"))}
            return {"OUTBOX_DSN": f"{dsn} passfile={rotate(tmp_path / 'pgpass', f'*:*:*:*:{password}')}"}

        database.execute(f"ALTER ROLE {role} PASSWORD 'first-secret'")
        env = provide("first-secret")
        pipeline.shipper.command("init", env=env)
        run = pipeline.shipper.start(env=env)
        pipeline.emit(1)
        assert pipeline.numbers(1) == [1]

        database.execute(f"ALTER ROLE {role} PASSWORD 'second-secret'")
        database.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s", [role])
        run.wait_for_log("password authentication failed")
        pipeline.emit(2)
        provide("second-secret")
        assert pipeline.numbers(2) == [1, 2]
        assert pipeline.dead_letters() == []
        assert "-secret" not in run.text
