"""A recovery that repeats an event also repeats the later ones of its aggregate."""

import pytest

from harness import wait_for
from harness.consumer import numbers_by_key
from losses import drop_slot, unsettled_rows


@pytest.mark.core
def test_a_later_event_of_an_older_transaction_is_repeated_too(pipeline):
    running = pipeline.start()
    pipeline.emit(0)
    with pipeline.database.connect() as older, pipeline.database.connect() as lingering:
        older.execute("BEGIN; SELECT pg_current_xact_id()")
        lingering.execute("BEGIN; SELECT pg_current_xact_id()")
        pipeline.emit(1)
        pipeline.emit(2, connection=older)
        pipeline.emit(3, "another", connection=older)
        older.execute("COMMIT")
        wait_for(lambda: unsettled_rows(pipeline) == 1, "the watermark to part the two transactions")
        assert running.stop() == 0
    drop_slot(pipeline)
    assert "sending 2 events" in pipeline.start().log
    assert numbers_by_key(pipeline.records(4)) == {"a": [0, 1, 2, 1, 2], "another": [3]}
