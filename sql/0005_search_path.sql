-- Keeps the functions of schema outbox from finding objects that others have made.

INSERT INTO outbox.migrations (version) VALUES (5);
