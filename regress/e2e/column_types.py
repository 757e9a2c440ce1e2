"""Column types for generated outboxes, each with values and the bytes that Kafka must get for them."""

from dataclasses import dataclass

# What the types below need, beyond the extensions.
EXTENSIONS = "CREATE EXTENSION citext; CREATE EXTENSION ltree; CREATE EXTENSION hstore"
OWN_TYPES = """
    CREATE TYPE mood AS ENUM ('calm', 'über it');
    CREATE TYPE pair AS (a int, b int);
    CREATE DOMAIN code AS varchar(30) CHECK (VALUE <> 'no');
    CREATE DOMAIN short_code AS code;
    CREATE DOMAIN blob AS bytea;
    CREATE DOMAIN document AS jsonb;
    CREATE DOMAIN truth AS boolean;
    CREATE DOMAIN moment AS timestamptz;
    CREATE DOMAIN stamped AS timestamptz DEFAULT now();
    CREATE DOMAIN quantity AS bigint;
    CREATE DOMAIN tags AS text[];
    CREATE DOMAIN path AS ltree
"""


@dataclass(frozen=True)
class Value:
    """`typed` is what a writer gives. The others are what differs from that: as text, in a header, and as raw bytes."""

    typed: str
    printed: str | None = None
    in_header: str | None = None
    raw: bytes | None = None

    @property
    def text(self) -> str:
        return self.typed if self.printed is None else self.printed

    @property
    def body(self) -> bytes:
        return self.text.encode() if self.raw is None else self.raw


@dataclass(frozen=True)
class Type:
    sql: str
    values: list[Value]
    refused_by: tuple[str, ...] = ()
    is_integer: bool = False
    is_payload: bool = False  # accepted as one without --column
    is_local_time: bool = False


ALL = ("decoder", "pgoutput", "poll")
TEXTS = [Value("a"), Value(""), Value("é 日本 'q' \"d\" \\x41 %s\n{a,b}"), Value(" NULL ")]
CODES = [Value("A-1"), Value("ü")]
BYTES = [Value("\\x00ff41", raw=b"\0\xffA"), Value("\\x", raw=b""), Value("\\x5c783431", raw=b"\\x41")]
JSONBS = [
    Value('{"b":1, "a":[1.50]}', '{"a": [1.50], "b": 1}'),
    Value("null"),
    Value('"' + "toasted " * 2000 + '"'),
]
TRUTHS = [Value("yes", "t", "true"), Value("no", "f", "false")]
MOMENTS = [
    Value("2027-03-04 05:06:07.5+09", "2027-03-03 20:06:07.5+00", "2027-03-03T20:06:07.500000Z"),
    Value("2026-10-25 00:30:00+00", None, "2026-10-25T00:30:00.000000Z"),
    Value("infinity"),
]
INTEGERS = [Value("7"), Value("-32768"), Value("0")]
PATHS = [Value("top.shop.a1"), Value("b")]

TYPES = [
    Type("text", TEXTS, is_payload=True),
    Type("varchar(80)", TEXTS, is_payload=True),
    Type('text COLLATE "POSIX"', TEXTS, is_payload=True),
    Type("short_code", CODES, is_payload=True),
    Type("bytea", BYTES, is_payload=True),
    Type("blob", BYTES, is_payload=True),
    Type("jsonb", JSONBS, is_payload=True),
    Type("document", JSONBS, is_payload=True),
    Type("json", [Value('{"b":1,  "b":2}'), Value("[]")], is_payload=True),
    Type("char(5)", [Value("ab", "ab   "), Value("é", "é    ")]),
    Type("name", CODES),
    Type("citext", [Value("Ab"), Value("aB")]),
    Type("mood", [Value("calm"), Value("über it")]),
    Type("smallint", INTEGERS, is_integer=True),
    Type("quantity", INTEGERS, is_integer=True),
    Type("numeric(8,3)", [Value("1.5", "1.500"), Value("NaN")]),
    Type("float8", [Value("0.30000000000000004"), Value("1e100", "1e+100")]),
    Type("money", [Value("1234.5", "$1,234.50")]),
    Type("uuid", [Value("A0EEBC999C0B4EF8BB6D6BB9BD380A11", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11")]),
    Type("boolean", TRUTHS),
    Type("truth", TRUTHS),
    Type("timestamptz", MOMENTS),
    Type("moment", MOMENTS),
    Type("timestamp", [Value("2026-10-25 02:30:00.25", None, "2026-10-25T02:30:00.250000Z")], is_local_time=True),
    Type("date", [Value("March 4, 2027", "2027-03-04")]),
    Type("interval", [Value("26 hours 3 days", "3 days 26:00:00")]),
    Type("inet", [Value("192.0.2.1/32", "192.0.2.1"), Value("2001:db8::/32")]),
    Type("varbit", [Value("101")]),
    Type("point", [Value("1, 2", "(1,2)")]),
    Type("regclass", [Value("outbox_dlq", "public.outbox_dlq")]),
    Type("ltree", PATHS, ("decoder",)),
    Type("public.path", PATHS, ("decoder",)),
    Type("hstore", [Value("a=>1", '"a"=>"1"')], ("decoder",)),
    Type("tsvector", [Value("b a", "'a' 'b'")], ("decoder",)),
    Type("tags", [Value("{a}")], ALL),
    Type("pair", [Value("(1,2)")], ALL),
    Type("int4range", [Value("[1,2)")], ALL),
]
