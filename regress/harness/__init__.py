"""Starts PostgreSQL, Kafka and the shipper for the tests, the demo and the benchmark.

Every server is a context manager: entering starts it on free loopback ports, and leaving removes all trace of it.
"""

from harness.connect import Connect
from harness.consumer import Consumer, Record
from harness.database import Database
from harness.events import Writer
from harness.kafka import Broker, Kafka
from harness.mock_kafka import MockKafka
from harness.pipeline import SOURCES, Pipeline
from harness.ports import free_port
from harness.postgres import Postgres
from harness.process import Process, interrupt_on_termination, scratch_directory
from harness.proxy import Proxy
from harness.shipper import Shipper, ShipperProcess
from harness.waiting import stays, wait_for

__all__ = [
    "SOURCES",
    "Broker",
    "Connect",
    "Consumer",
    "Database",
    "Kafka",
    "MockKafka",
    "Pipeline",
    "Postgres",
    "Process",
    "Proxy",
    "Record",
    "Shipper",
    "ShipperProcess",
    "Writer",
    "free_port",
    "interrupt_on_termination",
    "scratch_directory",
    "stays",
    "wait_for",
]
