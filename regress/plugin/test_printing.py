"""The plugin's own printers against the server's, on seeded random values."""

import json
import random
import uuid

import pytest

from plugin.stream import Slot, Stream

pytestmark = pytest.mark.core

ALPHABETS = ["abc xyz", 'a"\\/', "".join(map(chr, range(1, 128))), "é€😀\x7f\u0080¢Ü", "!#[]\x1f "]


def random_string(dice):
    plain = "x" * dice.choice([0, 0, dice.randrange(40)])
    mixed = "".join(dice.choices(dice.choice(ALPHABETS), k=dice.randrange(20)))
    return json.dumps(plain + mixed + plain[: dice.randrange(10)])


def random_number(dice):
    def digits():
        return "".join(dice.choices(dice.choice(["0123456789", "0001", "0"]), k=dice.randint(1, 14)))

    fraction = dice.choice(["", f".{digits()}"])
    exponent = dice.choice(["", "", f"e{dice.randint(-12, 12)}", f"e{dice.randint(-300, 300)}"])
    return f"{dice.choice(['', '-'])}{int(digits())}{fraction}{exponent}"


def random_json(dice, depth=0):
    size = dice.choice([0, 1, 2, 5, dice.randrange(80) if depth < 2 else 1])
    match dice.randrange(5 if depth < 12 else 3):
        case 0:
            return random_string(dice)
        case 1:
            return random_number(dice)
        case 2:
            return dice.choice(["null", "true", "false"])
        case 3:
            return "[" + ",".join(random_json(dice, depth + 1) for _ in range(size)) + "]"
        case _:
            return "{" + ",".join(f"{random_string(dice)}:{random_json(dice, depth + 1)}" for _ in range(size)) + "}"


def random_timestamp(dice):
    year = dice.choice([dice.randint(1990, 2040), dice.randint(1, 4713), dice.randint(1, 294276)])
    day = f"{year:04}-{dice.randint(1, 12):02}-{dice.randint(1, 28):02}"
    time = f"{dice.randrange(24)}:{dice.randrange(60)}:{dice.uniform(0, 59):.{dice.randrange(7)}f}"
    return f"{day} {time}Z" + (dice.choice(["", "", " BC"]) if year <= 4713 else "")


GENERATORS = {
    "jsonb": random_json,
    "timestamptz": random_timestamp,
    "timestamp": random_timestamp,
    "uuid": lambda dice: str(uuid.UUID(int=dice.getrandbits(128))),
    "bigint": lambda dice: str(dice.choice([1, -1]) * dice.getrandbits(dice.randrange(64))),
}


@pytest.mark.parametrize("kind", GENERATORS)
def test_values_are_exactly_what_the_server_prints(database, kind):
    dice = random.Random(kind)
    literals = [GENERATORS[kind](dice) for _ in range(4000)]
    database.execute(f"CREATE TABLE outbox_events (n serial, value {kind})")
    slot = Slot(database)
    database.execute(f"INSERT INTO outbox_events (value) SELECT unnest(%b::text[])::{kind}", [literals])

    printed = database.column("SELECT value::text FROM outbox_events ORDER BY n")
    assert len(printed) == len(literals)
    for event, text in zip(slot.events(), printed, strict=True):
        assert event["value"] == text.encode()


def test_a_generated_column_is_sent_only_if_it_is_stored(postgres, database):
    kind, expected = ("VIRTUAL", {"n": b"1"}) if postgres.major >= 18 else ("STORED", {"n": b"1", "twice": b"2"})
    database.execute(f"CREATE TABLE outbox_events (n int, twice int GENERATED ALWAYS AS (n * 2) {kind})")
    slot = Slot(database)
    database.execute("INSERT INTO outbox_events VALUES (1)")

    with Stream(slot) as stream:
        assert [transaction.events for transaction in stream.transactions()] == [[expected]]
        assert [column.name for column in stream.columns] == ["n", "twice"]
