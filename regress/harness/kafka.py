"""A throwaway Apache Kafka cluster in KRaft mode."""

import contextlib
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from confluent_kafka import KafkaException
from confluent_kafka import admin as kafka_admin

from harness import paths
from harness.java import FULL_JVM, QUICK_JVM, Properties, java, write_properties
from harness.ports import HOST, free_port, is_listening
from harness.process import Process, Resource, run
from harness.proxy import Proxy
from harness.waiting import DEADLINE, wait_for

CLUSTER_ID = "b3V0Ym94LWhhcm5lc3MtMQ"
START_DEADLINE = 180
# The brokers and the harness log in as a superuser, so that ACLs bind the anonymous CLIENT listener alone.
LISTENERS = {"CLIENT": "PLAINTEXT", "INTERNAL": "SASL_PLAINTEXT", "CONTROLLER": "SASL_PLAINTEXT"}
LOGIN = (
    "org.apache.kafka.common.security.plain.PlainLoginModule required "
    'username="harness" password="harness" user_harness="harness";'
)
COMMON_PROPERTIES: Properties = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "INTERNAL",
    "sasl.enabled.mechanisms": "PLAIN",
    "sasl.mechanism.controller.protocol": "PLAIN",
    "sasl.mechanism.inter.broker.protocol": "PLAIN",
    "listener.name.controller.plain.sasl.jaas.config": LOGIN,
    "listener.name.internal.plain.sasl.jaas.config": LOGIN,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.min.isr": 1,
    "group.initial.rebalance.delay.ms": 0,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    "log.index.size.max.bytes": 1 << 20,
    # A killed broker cannot register again until its old session has run out.
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 6000,
}
AUTHORIZER_PROPERTIES: Properties = {
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users": "User:harness",
    "allow.everyone.if.no.acl.found": "true",
}


class Broker:
    """One node, which is both a broker and a controller."""

    directory: Path
    process: Process

    def __init__(self, cluster: "Kafka", node_id: int, proxied: bool, fronted: Sequence[str]) -> None:
        self.id = node_id
        self.ports = {listener: free_port() for listener in cluster.listeners}
        self.proxy = Proxy(self.ports["CLIENT"]) if proxied else None
        self.front_ports = {listener: free_port() for listener in fronted}
        if self.proxy:
            self.front_ports["CLIENT"] = self.proxy.port
        self._cluster = cluster

    def address(self, listener: str = "CLIENT") -> str:
        return f"{HOST}:{self.front_ports.get(listener, self.ports[listener])}"

    def format(self, directory: Path, properties: Properties, arguments: Sequence[str]) -> None:
        self.directory = directory
        directory.mkdir()
        advertised = [name for name in self.ports if name != "CONTROLLER"]
        own = {
            "node.id": str(self.id),
            "log.dirs": str(directory / "data"),
            "listeners": ",".join(f"{name}://{HOST}:{port}" for name, port in self.ports.items()),
            "advertised.listeners": ",".join(f"{name}://{self.address(name)}" for name in advertised),
        }
        file = write_properties(directory / "server.properties", {**own, **properties})
        tool = java(self._cluster.version, QUICK_JVM, "kafka.tools.StorageTool", "format")
        run([*tool, "--cluster-id", self._cluster.cluster_id, "--config", file, *arguments])

    def launch(self) -> None:
        command = java(self._cluster.version, self._cluster.jvm, "kafka.Kafka", self.directory / "server.properties")
        self.process = Process(command, self.directory / "kafka.log")

    def wait_until_ready(self) -> None:
        self.process.wait_until(lambda: is_listening(self.ports["INTERNAL"]), "Kafka's port", START_DEADLINE)
        client = kafka_admin.AdminClient({**self._cluster.client_config, "bootstrap.servers": self.address("INTERNAL")})
        self.process.wait_until(
            lambda: self.id in client.list_topics(timeout=2).brokers, "Kafka", START_DEADLINE, KafkaException
        )

    def start(self, *, wait: bool = True) -> None:
        if not self.process.running:
            self.launch()
        if wait:
            self.wait_until_ready()

    def stop(self) -> None:
        self.process.stop(START_DEADLINE)

    def kill(self) -> None:
        self.process.kill()

    def freeze(self) -> None:
        self.process.freeze()

    def thaw(self) -> None:
        self.process.thaw()


class Kafka(Resource):
    """`properties` go over the brokers' defaults, and `listeners` maps further names to security protocols.

    `proxied` puts a Proxy before each broker's CLIENT listener; the harness's own clients bypass it.
    The listeners in `fronted` advertise each broker's `front_ports`, where the caller puts a proxy of its own.
    `format_arguments` are for Kafka's storage tool, such as --add-scram.
    """

    def __init__(
        self,
        brokers: int = 1,
        *,
        properties: Properties | None = None,
        listeners: Mapping[str, str] | None = None,
        authorizer: bool = False,
        proxied: bool = False,
        fronted: Sequence[str] = (),
        full_strength: bool = False,
        version: str = paths.KAFKA_VERSION,
        format_arguments: Sequence[str] = (),
        cluster_id: str = CLUSTER_ID,
    ) -> None:
        super().__init__()
        self.version = version
        self.cluster_id = cluster_id
        self.jvm = FULL_JVM if full_strength else QUICK_JVM
        self.listeners = {**LISTENERS, **(listeners or {})}
        self.brokers = [Broker(self, node_id, proxied, fronted) for node_id in range(brokers)]
        self._format_arguments = format_arguments
        self._properties: Properties = {
            **COMMON_PROPERTIES,
            **(AUTHORIZER_PROPERTIES if authorizer else {}),
            "controller.quorum.voters": ",".join(f"{b.id}@{b.address('CONTROLLER')}" for b in self.brokers),
            "listener.security.protocol.map": ",".join(f"{name}:{kind}" for name, kind in self.listeners.items()),
            "offsets.topic.replication.factor": brokers,
            "transaction.state.log.replication.factor": brokers,
            **(properties or {}),
        }

    def open(self) -> None:
        self.directory = self.scratch("kafka")
        for proxy in self.proxies:
            self.cleanup.enter_context(proxy)

        def prepare(broker: Broker) -> None:
            broker.format(self.directory / str(broker.id), self._properties, self._format_arguments)

        with ThreadPoolExecutor() as pool:
            list(pool.map(prepare, self.brokers))
        for broker in self.brokers:
            broker.launch()
            self.cleanup.callback(broker.kill)
        self.start()

    @property
    def proxies(self) -> list[Proxy]:
        return [broker.proxy for broker in self.brokers if broker.proxy]

    def address(self, listener: str = "CLIENT") -> str:
        return ",".join(broker.address(listener) for broker in self.brokers)

    @property
    def bootstrap(self) -> str:
        """What to give the shipper as --brokers."""
        return self.address()

    @property
    def client_config(self) -> dict[str, Any]:
        """Settings for a confluent_kafka client that no proxy and no ACL hinders."""
        return {
            "bootstrap.servers": self.address("INTERNAL"),
            "security.protocol": "SASL_PLAINTEXT",
            "sasl.mechanism": "PLAIN",
            "sasl.username": "harness",
            "sasl.password": "harness",
            "allow.auto.create.topics": False,
            "reconnect.backoff.max.ms": 500,
            "log_level": 0,
        }

    def start(self) -> None:
        """Starts the brokers that are down, and waits for all."""
        for broker in self.brokers:
            broker.start(wait=False)
        for broker in self.brokers:
            broker.wait_until_ready()
        self.admin = kafka_admin.AdminClient(self.client_config)

    def stop(self) -> None:
        for broker in self.brokers:
            broker.stop()

    def heal(self) -> None:
        """Undoes every fault."""
        for proxy in self.proxies:
            proxy.restore()
        for broker in self.brokers:
            broker.thaw()
        if not all(broker.process.running for broker in self.brokers):
            self.start()

    @contextlib.contextmanager
    def unreachable(self) -> Iterator[None]:
        """An outage for the CLIENT listener alone, without the wait for a restart. Needs `proxied`."""
        assert self.proxies
        for proxy in self.proxies:
            proxy.refuse()
        try:
            yield
        finally:
            self.heal()

    def topics(self) -> dict[str, Any]:
        return dict(self.admin.list_topics(timeout=DEADLINE).topics)

    def create_topic(
        self,
        name: str | None = None,
        *,
        partitions: int = 3,
        config: Properties | None = None,
        assignment: Sequence[Sequence[int]] | None = None,
    ) -> str:
        """Returns its name once each partition has a leader. `assignment` lists each partition's brokers.

        By default the name is unique and every broker has a replica.
        """
        name = name or f"topic-{uuid.uuid4().hex[:12]}"
        texts = {key: str(value) for key, value in (config or {}).items()}
        if assignment:
            topic = kafka_admin.NewTopic(
                name, len(assignment), replica_assignment=[list(ids) for ids in assignment], config=texts
            )
        else:
            topic = kafka_admin.NewTopic(name, partitions, len(self.brokers), config=texts)
        _complete(self.admin.create_topics([topic]))

        def led() -> bool:
            found = self.admin.list_topics(name, timeout=DEADLINE).topics[name].partitions
            return bool(found) and all(partition.leader >= 0 for partition in found.values())

        wait_for(led, f"leaders for {name}")
        return name

    def delete_topic(self, name: str) -> None:
        _complete(self.admin.delete_topics([name]))
        wait_for(lambda: name not in self.topics(), f"{name} to go")

    def add_partitions(self, name: str, assignment: Sequence[Sequence[int]]) -> None:
        """`assignment` lists each new partition's brokers."""
        count = len(self.topics()[name].partitions) + len(assignment)
        more = kafka_admin.NewPartitions(name, count, replica_assignment=[list(ids) for ids in assignment])
        _complete(self.admin.create_partitions([more]))
        wait_for(lambda: len(self.topics()[name].partitions) == count, f"the new partitions of {name}")

    def configure_topic(self, name: str, config: Properties) -> None:
        setting = kafka_admin.AlterConfigOpType.SET
        entries = [kafka_admin.ConfigEntry(key, str(v), incremental_operation=setting) for key, v in config.items()]
        resource = kafka_admin.ConfigResource("topic", name, incremental_configs=entries)
        _complete(self.admin.incremental_alter_configs([resource]))

        def applied() -> bool:
            [current] = _complete(self.admin.describe_configs([kafka_admin.ConfigResource("topic", name)]))
            return all(current[key].value == str(value) for key, value in config.items())

        wait_for(applied, f"the new settings of {name}")

    def add_acl(self, topic: str, principal: str, operation: str, permission: str = "ALLOW") -> None:
        rule = _rule(kafka_admin.AclBinding, topic, principal, operation, permission)
        _complete(self.admin.create_acls([rule]))
        wait_for(lambda: rule in self._acls(topic), f"the ACL on {topic}")

    def forbid(self, topic: str, operation: str = "ALL") -> None:
        """Denies anonymous clients one operation on the topic, such as WRITE, or all. Needs `authorizer`."""
        self.add_acl(topic, "User:ANONYMOUS", operation, "DENY")
        self.add_acl(topic, "User:ANONYMOUS", "ALL")

    def permit(self, topic: str) -> None:
        """Removes the topic's ACLs."""
        _complete(self.admin.delete_acls([_rule(kafka_admin.AclBindingFilter, topic)]))
        wait_for(lambda: not self._acls(topic), f"the ACLs on {topic} to go")

    def _acls(self, topic: str) -> list[Any]:
        return list(self.admin.describe_acls(_rule(kafka_admin.AclBindingFilter, topic)).result(DEADLINE))


def _rule(
    kind: Callable[..., Any], topic: str, principal: str | None = None, operation: str = "ANY", permission: str = "ANY"
) -> Any:
    return kind("TOPIC", topic, "LITERAL", principal, "*", operation, permission)


def _complete(futures: Mapping[Any, Future[Any]]) -> list[Any]:
    return [future.result(DEADLINE) for future in futures.values()]
