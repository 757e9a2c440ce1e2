"""pgoutput leaves out a new child's rows until it is published, and later rows must not overtake them."""

import pytest


@pytest.mark.core
@pytest.mark.sources("pgoutput")
def test_rows_of_the_parent_wait_for_those_of_its_first_child(bare_pipeline):
    pipeline = bare_pipeline
    pipeline.database.execute("CREATE TABLE own (id bigserial, aggregate_id text DEFAULT 'a', payload jsonb)")
    pipeline.use_table("public.own")
    pipeline.init()
    pipeline.start()
    # In quick succession, so that the shipper has just found the table childless.
    pipeline.database.execute("""
        DO $$ BEGIN
            FOR n IN 1..40 LOOP
                IF n = 30 THEN
                    CREATE TABLE child () INHERITS (own);
                    INSERT INTO child (payload) VALUES (jsonb_build_object('n', n));
                ELSE
                    INSERT INTO own (payload) VALUES (jsonb_build_object('n', n));
                END IF;
                COMMIT;
                PERFORM pg_sleep(0.005);
            END LOOP;
        END $$
    """)
    assert pipeline.numbers(40) == list(range(1, 41))
