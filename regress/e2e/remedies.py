"""Every message that names a remedy, and the test that applies it.

A message is known by a few of its words. `unlisted` finds those in the source that no entry here accounts for.
"""

import re
from collections.abc import Iterator

from harness.paths import ROOT

# A remedy is a clause that starts with one of these, or that names a command.
VERBS = (
    "add|check|choose|correct|create|detach|drop|end|give|grant|install|leave|let|list|make|name|pass|point|quote|raise"
    "|rebuild|remove|retry|run|say|set|stop|upgrade|use|write"
)
REMEDY = re.compile(rf"; (?:or )?(?:{VERBS})[ :]|\b(?:[Rr]un|with|see) `?outbox-shipper [a-z]")
C_STRINGS = re.compile(r'(?:"(?:[^"\\\n]|\\.)*"\s*(?:[A-Z_]+\s*(?="))?)+')
SQL_STRINGS = re.compile(r"(?:'(?:[^']|'')*'\s*)+")

HERE = "test_remedies"
TESTED_BY = {
    f"{HERE}::test_after_init": [
        "is set up already; leave it out",
        "ships table %s, not %s",
        "was set up for --source %s; use that",
        "to change to or from poll",
        "a shipper is running on slot",
        "has been shipped with --column",
        "no longer exists; give its new name",
        "is a temporary table",
        "is a foreign table, so its inserts never reach WAL; run: ALTER TABLE %2$s DETACH",
        "is from an earlier release",
        "the key is a bytea",
        "is from a later release",
        "events; let outbox-shipper run deliver them",
        "dead letters; retry or discard them",
        "is another slot's; add --slot",
        "for want of a partition",
        "cannot listen on",
        "lacks %2$s on %3$s; run: GRANT",
        "run: GRANT USAGE ON SCHEMA outbox",
        "upkeep needs role",
        "upkeep needs the tables' owner",
        "row security would hide rows",
        "run: ALTER ROLE %s REPLICATION",
        "no broker answers",
    ],
    f"{HERE}::test_before_init": [
        "exists that init did not make",
        "is not registered by init",
        "belongs to %s; choose another name",
        "covers other tables",
        "cannot find table",
        "or name yours with --table",
        "is not jsonb, json, text or bytea",
        "polling reads the whole table",
        "the one behind it",
        "so it cannot mark rows as published",
        "whose rows cannot be marked; detach it",
    ],
    f"{HERE}::test_options": [
        "write it like",
        "is already sent; choose its column",
        "quote any value that has spaces",
        "give it a value",
        "give that as --dsn",
        "takes no value",
        "names no file",
        "this command needs a topic",
        "this command needs Kafka",
        "write a property as",
        "could weaken delivery",
    ],
    f"{HERE}::test_the_servers_settings": [
        "wal_level is",
        "no replication slot is free",
        "no WAL sender is free",
        "max_slot_wal_keep_size is unlimited",
        "so commits would wait for Kafka",
    ],
    f"{HERE}::test_a_server_without_the_plugin": [
        "run outbox-shipper init --source pgoutput",
        "install the plugin on the database server",
    ],
    "test_check::test_servers_with_and_without_a_list_of_allowed_plugins": ["output_plugin_libraries"],
    "test_check::test_a_pooler_is_refused_in_plain_words": ["past the pooler"],
    "test_consent::test_accepting_deposes_the_leader_in_mid_rollout": ["correct this shipper's options"],
    "test_consent::test_moving_to_another_cluster": ["another Kafka cluster"],
    "test_consent::test_a_restored_database_waits_to_be_told": ["restored from a dump or upgraded"],
    "test_consent::test_consents_are_remembered": ["--allow-unordered-recovery"],
    "test_coverage::test_a_child_that_cannot_be_published_stops_the_stream": ["inherits from %s, but publication"],
    "test_coverage::test_unlogged_and_foreign_children_are_refused_by_name": [
        "is unlogged",
        "run: ALTER TABLE %1$s NO INHERIT",
        "never reach WAL; detach it",
    ],
    "test_decoding_errors::test_a_plugin_that_is_older_than_the_shipper": ["install the plugin of release"],
    "test_decoding_errors::test_an_old_minor_release_is_refused_and_pgoutput_works": ["has faults of logical decoding"],
    "test_possible_loss::test_a_change_of_source_asks_first_too": ["changing the source replaces"],
    "test_possible_loss::test_a_valid_slot_with_the_only_copy_is_not_replaced_unasked": ["to give those up"],
    "test_possible_loss::test_the_report_has_the_span_and_stands_until_it_is_acknowledged": [
        "rebuild those that Kafka"
    ],
    "test_poll_marks::test_a_mark_that_cannot_work_is_refused_with_its_remedy": [
        "must be NULL until a row is published",
        "new rows would count as published",
        "replaces updates of",
    ],
    "test_poll_marks::test_a_trigger_that_refuses_the_mark_stops_the_poll_aloud_without_repeats": [
        "let that update through"
    ],
    "test_poll_marks::test_pruning_by_a_flag_needs_a_time": ["does not tell their age"],
    "test_own_tables::test_a_column_that_only_another_source_yields_names_that_source": [
        "pgoutput leaves out",
        "the plugin does not send",
    ],
    "test_own_tables::test_a_mistyped_column_is_refused_with_the_names_there_are": ["for --header; correct that name"],
    "test_logins::test_oauthbearer_names_what_it_lacks": ["has no source of tokens"],
    "test_drop::test_run_does_not_bring_the_slot_back_before_init": ["is not set up, or was dropped"],
    "test_init::test_run_waits_for_init": ["is not set up; run outbox-shipper init"],
    "test_init::test_rows_already_there_need_a_decision": ["already has rows"],
    "test_source_pgoutput::test_damage_while_streaming_is_reported_and_loses_nothing": ["init to repair it"],
    "test_schema_changes::test_losing_a_needed_column_pauses_until_it_is_mapped": ["the outbox has no column"],
    "test_schema_changes::test_a_column_dropped_beside_a_new_one_can_be_done_without": ["seems to have been renamed"],
    "test_unusable_topics::test_a_missing_topic_is_never_created_and_its_hold_outlives_the_shipper": ["; create it"],
    "test_unusable_topics::test_a_forbidden_topic": ["grant this principal Write"],
    "test_options::test_a_line_break_in_a_variable_of_libpq_is_named": ["ends in a line break"],
}

# These stop no delivery that a test could see resume.
UNTESTABLE = {
    "see outbox-shipper": "points at more information",
    "see why with outbox-shipper": "points at more information",
    "so it is not tested; give --topic": "a note of check",
    "retry every failed row;": "the help of an option",
    "this librdkafka lacks": "needs a librdkafka older than any that the shipper links with",
    "cannot log in to Kafka 4 with SCRAM": "needs another librdkafka; .ci/run repeats the logins with the newest",
}


def _sql_strings(text: str) -> list[str]:
    return [re.sub(r"'\s+'", "", found).strip() for found in SQL_STRINGS.findall(text)]


def messages() -> Iterator[tuple[str, str]]:
    """Each file's strings that name a remedy."""
    for path in sorted([*ROOT.glob("shipper/*/*.[ch]"), *ROOT.glob("sql/[0-9]*.sql")]):
        text = path.read_text()
        if path.suffix == ".sql":
            strings = _sql_strings(re.sub(r"(?m)(^|\s)-- .*", "", text))
        else:
            code = re.sub(r"(?m)(^|\s)// .*|'\\?\"'", "", text)
            strings = []
            for found in C_STRINGS.findall(code):
                joined = re.sub(r'(?<!\\)"\s+"', "", found).strip()
                strings += _sql_strings(joined) if re.match(r'"\s*(SELECT|WITH|,) ', joined) else [joined]
        yield from ((str(path.relative_to(ROOT)), string) for string in strings if REMEDY.search(string))


def unlisted() -> list[str]:
    known = [*UNTESTABLE, *(words for listed in TESTED_BY.values() for words in listed)]
    return [f"{path}: {message}" for path, message in messages() if not any(words in message for words in known)]
