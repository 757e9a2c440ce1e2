"""Fixtures of the end-to-end tests. The servers are shared; databases, slots and topics are each test's own."""

from collections.abc import Generator, Iterator

import pytest

from harness import SOURCES, Database, Kafka, Pipeline, Postgres, Shipper, interrupt_on_termination
from harness.events import STRICT_TOPIC_LIMIT


def pytest_configure() -> None:
    interrupt_on_termination()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("sources"):
        metafunc.parametrize("source", marker.args or SOURCES)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Adds the logs of a test's shippers and servers to its failure."""
    report = yield
    if report.failed and report.when == "call":
        for name, value in getattr(item, "funcargs", {}).items():
            shipper = value.shipper if isinstance(value, Pipeline) else value
            if isinstance(shipper, Shipper) and shipper.report() not in dict(report.sections).values():
                report.sections.append((f"shipper of {name}", shipper.report()))
            if isinstance(value, Postgres):
                report.sections.append((f"log of {name}", value.log[-2000:]))
    return report


@pytest.fixture(scope="session")
def postgres() -> Iterator[Postgres]:
    """A test may stop or freeze it: the `database` fixture brings it back."""
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def shared_kafka() -> Iterator[Kafka]:
    with Kafka(authorizer=True, proxied=True) as cluster:
        yield cluster


@pytest.fixture
def kafka(shared_kafka: Kafka) -> Iterator[Kafka]:
    """One broker behind a proxy, with ACLs on. It allows topics to be auto-created, as a stock broker does."""
    yield shared_kafka
    shared_kafka.heal()


@pytest.fixture
def database(postgres: Postgres) -> Iterator[Database]:
    with postgres.database() as fresh:
        yield fresh


@pytest.fixture
def source() -> str:
    """Replaced by the `sources` marker."""
    return "decoder"


@pytest.fixture
def shipper(database: Database) -> Iterator[Shipper]:
    """For commands that need no Kafka."""
    with Shipper({"dsn": database.dsn(), "slot": database.name}) as fresh:
        yield fresh


@pytest.fixture
def bare_pipeline(database: Database, kafka: Kafka, source: str) -> Iterator[Pipeline]:
    """Before `init`."""
    with Pipeline(database, kafka, source) as fresh:
        yield fresh


@pytest.fixture
def pipeline(bare_pipeline: Pipeline) -> Pipeline:
    """After `init`, with no shipper running yet."""
    bare_pipeline.init()
    return bare_pipeline


@pytest.fixture
def strict_pipeline(database: Database, kafka: Kafka, source: str) -> Iterator[Pipeline]:
    """Like `pipeline`, with a topic that rejects an event whose padding is TOO_LARGE."""
    topic = kafka.create_topic(config={"max.message.bytes": STRICT_TOPIC_LIMIT})
    with Pipeline(database, kafka, source, topic) as fresh:
        fresh.init()
        yield fresh
