from collections.abc import Iterator

import pytest

from harness import Kafka


@pytest.fixture
def cluster() -> Iterator[Kafka]:
    """Not kept for the next test, as three idle brokers are a load of their own."""
    with Kafka(3, proxied=True) as three_brokers:
        yield three_brokers
