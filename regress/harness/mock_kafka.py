"""librdkafka's embedded broker, for the demo and for errors that a real one cannot be made to give.

It checks neither sizes nor sequence numbers, so it proves nothing about order.
"""

import ctypes
from ctypes import c_char_p, c_int, c_int16, c_size_t, c_void_p
from typing import Any

from harness.process import Resource

PRODUCER = 0
PRODUCE_REQUEST = 0


class MockKafka(Resource):
    def open(self) -> None:
        self._library = ctypes.CDLL("librdkafka.so.1")
        config = c_void_p(self._call("conf_new", c_void_p))
        self._call("conf_set", c_int, config, b"log_level", b"0", None, c_size_t(0))
        host = c_void_p(self._call("new", c_void_p, PRODUCER, config, None, c_size_t(0)))
        self.cleanup.callback(self._call, "destroy", None, host)
        self._cluster = c_void_p(self._call("mock_cluster_new", c_void_p, host, 1))
        self.cleanup.callback(self._call, "mock_cluster_destroy", None, self._cluster)
        self.bootstrap: str = self._call("mock_cluster_bootstraps", c_char_p, self._cluster).decode()
        self.client_config = {"bootstrap.servers": self.bootstrap, "log_level": 0}

    def create_topic(self, name: str, partitions: int = 3) -> None:
        self._call("mock_topic_create", c_int, self._cluster, name.encode(), partitions, 1)

    def fail_produce_requests(self, *codes: int) -> None:
        """Answers the next requests with these error codes, one each."""
        errors = (c_int * len(codes))(*codes)
        request = c_int16(PRODUCE_REQUEST)
        self._call("mock_push_request_errors_array", None, self._cluster, request, c_size_t(len(codes)), errors)

    def set_topic_error(self, name: str, code: int) -> None:
        """Reports this error for the topic in metadata; 0 ends it."""
        self._call("mock_topic_set_error", None, self._cluster, name.encode(), code)

    def _call(self, name: str, result_type: Any, *arguments: object) -> Any:
        function = self._library[f"rd_kafka_{name}"]
        function.restype = result_type
        return function(*arguments)
