-- What a slot has been told that it may do.

-- Slots that exist already keep what they have done so far, hence the two defaults.
ALTER TABLE outbox.slots
    -- Upkeep may delete the published rows of a polled table.
    ADD prunes_published boolean NOT NULL DEFAULT true,
    -- The table may be read although it cannot give its rows' order.
    ADD allows_unordered_recovery boolean NOT NULL DEFAULT true;
ALTER TABLE outbox.slots
    ALTER prunes_published SET DEFAULT false,
    ALTER allows_unordered_recovery SET DEFAULT false;

INSERT INTO outbox.migrations (version) VALUES (8);
