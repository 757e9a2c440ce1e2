-- What a slot has been told that it may do.

INSERT INTO outbox.migrations (version) VALUES (8);
