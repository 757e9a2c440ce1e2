"""Which build and which servers are under test, as chosen by the environment."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD") or ROOT / "build")
TOOLS = Path(os.environ.get("TOOLS_DIR") or f"/var/tmp/outbox-tools-{os.getuid()}")
PG_CONFIG = os.environ.get("PG_CONFIG") or "pg_config"
SHIPPER = Path(os.environ.get("SHIPPER") or BUILD / "outbox-shipper")
KAFKA_VERSION = os.environ.get("KAFKA_VERSION") or "4.4.0"
LIBRDKAFKA_DIR = os.environ.get("LIBRDKAFKA_DIR")
