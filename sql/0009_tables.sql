-- Reading the users' own tables.

INSERT INTO outbox.migrations (version) VALUES (9);
