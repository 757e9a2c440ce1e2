"""Running Kafka's Java programs straight from their jars."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import paths

# Starts in half the time and leaves the cores to the code under test.
QUICK_JVM = ("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData")
# What Kafka's own start scripts choose.
FULL_JVM = ("-Xms1g", "-Xmx1g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20", "-XX:InitiatingHeapOccupancyPercent=35")

Properties = Mapping[str, str | int]


def java(version: str, jvm_options: Sequence[str], main_class: str, *arguments: str | Path) -> list[str | Path]:
    jars = paths.TOOLS / f"kafka-{version}"
    if not jars.is_dir():
        raise FileNotFoundError(f"{jars} is missing: run regress/harness/install.sh kafka-{version}")
    logging = ["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-Dorg.slf4j.simpleLogger.showDateTime=true"]
    return ["java", *logging, *jvm_options, "-cp", jars / "*", main_class, *arguments]


def write_properties(path: Path, properties: Properties) -> Path:
    escaped = {name: str(value).replace("\\", "\\\\").replace("\n", "\\n") for name, value in properties.items()}
    path.write_text("".join(f"{name}={value}\n" for name, value in escaped.items()))
    return path
