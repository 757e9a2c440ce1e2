"""The images and the Debian packages, built and run on a clean Debian 13."""

import json
import re
import urllib.parse
import urllib.request

import psycopg
import pytest

from containers import BASE, Images, pid_1_of, stop_pid_1
from harness import Consumer, Database, Pipeline, Postgres, Process, free_port
from harness.events import STRICT_TOPIC_LIMIT, TOO_LARGE, Writer
from harness.paths import ROOT
from harness.ports import HOST
from harness.process import run
from manual import code_block, code_blocks, create_shipper_role
from secured import PASSWORD, USER, Authority, demand_tls_and_scram, sasl_login, secure_kafka

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def images():
    # Here rather than in the Makefile, so that the other soak tests need no root.
    run([ROOT / "regress/harness/install.sh", "containers"])
    with Images() as store:
        yield store


def start_prometheus(pipeline, target_port):
    """Returns the process, and a function that gives the labels of each result of a query."""
    directory, port = pipeline.scratch("prometheus"), free_port()
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ROOT / "shipper/deploy/prometheus/alerts.yml")],
        "scrape_configs": [{"job_name": "outbox-shipper", "static_configs": [{"targets": [f"{HOST}:{target_port}"]}]}],
    }
    (directory / "config.yml").write_text(json.dumps(config))
    options = ["--config.file=config.yml", "--storage.tsdb.path=data", f"--web.listen-address={HOST}:{port}"]
    process = pipeline.cleanup.enter_context(Process(["prometheus", *options], directory / "log"))

    def query(expression):
        address = f"http://{HOST}:{port}/api/v1/query?query={urllib.parse.quote(expression)}"
        with urllib.request.urlopen(address) as response:
            return [sample["metric"] for sample in json.load(response)["data"]["result"]]

    return process, query


def test_the_image_ships_securely_and_prometheus_fires_the_p1(images):
    images.make("image", f"BASE={BASE}", "IMAGE=localhost/shipper")
    config = images.config("localhost/shipper")
    assert (config["Cmd"], config["User"]) == (["run"], "10001:10001")
    assert "OUTBOX_LISTEN=0.0.0.0:9745" in config["Env"]
    container = images.create("localhost/shipper")

    authority = Authority(images.shared)
    (images.shared / "password").write_text(PASSWORD)
    env = sasl_login("/mnt/authority.pem", "/mnt/password", "SCRAM-SHA-512")
    with Postgres() as postgres, secure_kafka(authority) as kafka:
        database = postgres.create_database()
        demand_tls_and_scram(postgres, authority)
        role = create_shipper_role(database, "The shipper owns the outbox")
        database.execute(f"ALTER ROLE {role} PASSWORD 'secret'")
        topic = kafka.create_topic(config={"max.message.bytes": STRICT_TOPIC_LIMIT})
        kafka.add_acl(topic, f"User:{USER}", "READ")

        with Pipeline(database, kafka, topic=topic) as pipeline:
            shipper, port = pipeline.shipper, free_port()
            shipper.binary = images.launcher(container, config["Entrypoint"], config["User"], "ro")
            dsn = database.dsn(user=role, password="secret", sslmode="verify-full", sslrootcert="/mnt/authority.pem")
            shipper.options |= {"dsn": dsn, "brokers": kafka.address("SASL"), "listen": f"{HOST}:{port}"}
            shipper.command("init", env=env)
            assert "seen but not written" in shipper.command("check", env=env, status=1).text
            kafka.permit(topic)
            kafka.add_acl(topic, f"User:{USER}", "WRITE")
            shipper.command("check", env=env)
            first = shipper.start(env=env)
            assert_confined(first)
            pipeline.emit_many(range(1000))
            assert pipeline.numbers(1000) == list(range(1000))

            prometheus, query = start_prometheus(pipeline, port)
            firing, p1 = 'ALERTS{alertstate="firing"}', 'ALERTS{alertstate="firing", priority="P1"}'
            prometheus.wait_until(lambda: query("outbox_events_delivered_total == 1000"), "a scrape", ignore=OSError)
            assert query(firing) == []
            pipeline.emit(1000, padding=TOO_LARGE)
            [alert] = prometheus.wait_until(lambda: query(p1), "the P1")
            assert (alert["alertname"], alert["slot"]) == ("OutboxDeadLetter", pipeline.slot)

            assert stop_pid_1(first) == 0
            prometheus.wait_until(lambda: query('ALERTS{alertname="OutboxNoActiveShipper"}'), "the gap to be seen")
            assert query(p1) == [alert]
            shipper.start(env=env)
            kafka.configure_topic(topic, {"max.message.bytes": 1 << 20})
            shipper.command("dlq", "retry", "--all", env=env)
            assert pipeline.numbers(1001) == list(range(1001))
            prometheus.wait_until(lambda: not query(firing), "the P1 to clear")


def assert_confined(wrapper):
    process = pid_1_of(wrapper)
    assert "Uid:\t10001\t10001" in (process / "status").read_text()
    with pytest.raises(OSError, match="Read-only file system"):
        (process / "root/tmp/file").touch()


def test_the_postgres_image_starts_ready_for_the_plugin(images):
    base = images.create(BASE)
    images.shell(base, "apt-get update; apt-get install -y --no-install-recommends postgresql-17")
    images.buildah("config", "--env=PG_MAJOR=17", base)
    images.buildah("commit", base, "localhost/postgres")
    images.make("image-postgres", "BASE=localhost/postgres", "POSTGRES_IMAGE=localhost/outbox-postgres")

    port = free_port()
    script = "cd /usr/lib/postgresql/17/bin; ./initdb -N /tmp/data; exec ./postgres -D /tmp/data -h $0 -p $1"
    server = images.launcher(images.create("localhost/outbox-postgres"), ["sh", "-ec", script], "postgres:postgres")
    with Process([server, HOST, str(port)], images.scratch("server") / "log") as process:
        admin = Database(port, "postgres")
        limit = "SHOW max_slot_wal_keep_size"
        assert process.wait_until(lambda: admin.value(limit), "PostgreSQL", ignore=psycopg.OperationalError) == "20GB"
        assert admin.value("SELECT slot_name FROM pg_create_logical_replication_slot('s', 'outbox_decoder')") == "s"


def manual_steps(heading, *left_out):
    """A shell block of the manual, for root and without the lines that need a person or systemd."""
    lines = code_block("deployment.md", heading, "sh").splitlines()
    kept = [line.removeprefix("sudo ") for line in lines if not any(word in line for word in left_out)]
    return "\n".join(kept).replace("apt-get", "apt-get -y --no-install-recommends")


def build_packages(images):
    """After the README's own build and install, so that its list of dependencies is shown to be complete."""
    install = code_block("../README.md", "Your first event", "sh").replace("apt-get", "apt-get --no-install-recommends")
    script = f"""
        apt-get update; apt-get install -y --no-install-recommends sudo postgresql
        mkdir /clone; cd /src; cp -r Makefile outbox_decoder proto shipper sql /clone; cd /clone
        {install}
        outbox-shipper --version; test -f /usr/lib/postgresql/17/lib/outbox_decoder.so
        apt-get install -y --no-install-recommends dpkg-dev; make deb; mkdir /mnt/build; cp -r build/deb /mnt/build
    """
    images.shell(images.create(BASE), script)


def follow_the_readme(images, as_root, kafka):
    """On the stock cluster, through its socket alone: its port on this machine may be someone else's."""
    _, commands, insert = code_blocks("../README.md", "Your first event", "sh")[:3]
    create, init, ship = commands.replace("localhost:9092", kafka.bootstrap).splitlines()
    topic = kafka.create_topic("orders.lifecycle.v1")
    run([as_root, "pg_conftool 17 main set listen_addresses ''; pg_conftool 17 main set port 5432"])

    refusal = run([as_root, f"pg_ctlcluster 17 main start; {create}; ! {init} 2>&1; pg_ctlcluster 17 main stop"])
    fixes = re.findall(r"run: (ALTER SYSTEM [^;]+;)", refusal)
    assert {"wal_level", "max_slot_wal_keep_size"} <= {fix.split()[3] for fix in fixes}
    (images.shared / "fixes.sql").write_text("\n".join(fixes))

    script = f"""
        pg_ctlcluster 17 main start; sudo -u postgres psql -v ON_ERROR_STOP=1 -f /mnt/fixes.sql
        pg_ctlcluster 17 main restart; {init}
        {ship} --listen {HOST}:{free_port()} &
        {insert}
        {ship.replace(" run ", " check ")}; echo checked; wait
    """
    with Process([as_root, script], images.scratch("readme") / "log") as terminal:
        terminal.wait_for_log("checked")
        with Consumer(kafka.client_config, topic) as consumer:
            assert [(record.key, record.value) for record in consumer.wait_for(1)] == [(b"42", b'{"total": 1299}')]


def test_the_packages_reach_a_first_event_and_leave_nothing_behind(images, kafka):
    build_packages(images)
    clean = images.create(BASE)
    root = images.root(clean)
    install = manual_steps("Debian packages", "/etc/default", "systemctl")
    images.shell(clean, f"apt-get update; apt-get install -y sudo; cd /mnt\n{install}")
    assert run(["systemd-analyze", "verify", f"--root={root}", "--recursive-errors=no", "outbox-shipper.service"]) == ""
    as_root = images.launcher(clean, ["sh", "-ec"])
    follow_the_readme(images, as_root, kafka)

    # The same again on a new cluster, as docs/deployment.md has it: with a role and a service.
    port, logs = free_port(), images.scratch("logs")
    run([as_root, f"pg_dropcluster 17 main; pg_createcluster --port {port} 17 main"])
    (root / "etc/postgresql/17/main/pg_hba.conf").write_text(f"local all all peer\nhost all all {HOST}/32 trust\n")
    preparation = [code_block("deployment.md", "Preparing PostgreSQL", language) for language in ("sql", "psql")]
    (images.shared / "prepare.sql").write_text("".join(preparation) + "CREATE DATABASE shop;")
    psql = "runuser -u postgres -- psql -v ON_ERROR_STOP=1 -f /mnt/prepare.sql"
    run([as_root, f"pg_ctlcluster 17 main start; {psql}; pg_ctlcluster 17 main stop"])

    shop = Database(port, "shop")
    # The shell stays as PID 1, which has to be root's to end with the test.
    with Process([as_root, "pg_ctlcluster --foreground 17 main start; exit"], logs / "postgres") as server:
        server.wait_until(lambda: shop.value("SELECT true"), "PostgreSQL", ignore=psycopg.OperationalError)
        role, topic = create_shipper_role(shop, "The shipper owns the outbox"), kafka.create_topic()
        options = {
            "DSN": shop.dsn(user=role),
            "BROKERS": kafka.bootstrap,
            "TOPIC": topic,
            "LISTEN": f"{HOST}:{free_port()}",
        }
        with (root / "etc/default/outbox-shipper").open("a") as file:
            file.writelines(f'OUTBOX_{name}="{value}"\n' for name, value in options.items())
        run([as_root, manual_steps("Debian packages", "apt-get", "sudoedit", "systemctl")])

        as_service = "setpriv --reuid=outbox-shipper --regid=outbox-shipper --init-groups --pdeathsig=keep"
        with Process(
            [as_root, f"set -a; . /etc/default/outbox-shipper; exec {as_service} outbox-shipper run"], logs / "shipper"
        ) as service:
            service.wait_for_log("streaming")
            Writer(shop).emit(1)
            with Consumer(kafka.client_config, topic) as consumer:
                assert [record.n for record in consumer.wait_for(1)] == [1]
            assert stop_pid_1(service) == 0

        run([as_root, manual_steps("Uninstalling", "systemctl")])
        shop.execute(code_block("deployment.md", "Uninstalling", "sql"))
        assert shop.column("SELECT slot_name FROM pg_replication_slots") == []
        assert shop.column("SELECT relname FROM pg_class WHERE relname LIKE 'outbox%'") == []
    assert [path for top in ("usr", "etc") for path in (root / top).rglob("*outbox*")] == []
