\getenv suite PG_ABS_SRCDIR
\cd :suite
\i sql/include/setup.sql

CREATE TABLE outbox_events (n int, note text);
CREATE TABLE child () INHERITS (outbox_events);
CREATE TABLE other.grandchild (extra int DEFAULT 7) INHERITS (child);

-- Every level counts, with the columns that it has.
INSERT INTO outbox_events VALUES (1, 'parent');
INSERT INTO child VALUES (2, 'child');
INSERT INTO other.grandchild VALUES (3, wire.noise(20000));
SELECT * FROM wire.events();

-- The outbox may be any of several parents. A table that descends from it twice yields each row once.
CREATE TABLE audited (who text);
CREATE TABLE mixed () INHERITS (audited, outbox_events);
CREATE TABLE diamond () INHERITS (child, mixed);
INSERT INTO audited VALUES ('not an event');
INSERT INTO mixed VALUES ('me', 4, 'mixed');
INSERT INTO diamond VALUES (5, 'diamond', 'me');
ALTER TABLE diamond NO INHERIT child;
INSERT INTO diamond VALUES (6, 'one path left', 'me');
ALTER TABLE mixed NO INHERIT outbox_events;
INSERT INTO diamond VALUES (-1, 'none left', 'me');
SELECT * FROM wire.events();

-- A table counts from INHERIT to NO INHERIT, with its own descendants.
CREATE TABLE shuffled (gone int, note text, n int);
ALTER TABLE shuffled DROP gone;
CREATE TABLE below () INHERITS (shuffled);
BEGIN;
INSERT INTO below VALUES ('before', -2);
ALTER TABLE shuffled INHERIT outbox_events;
INSERT INTO shuffled VALUES ('adopted', 7);
INSERT INTO below VALUES ('adopted', 8);
ALTER TABLE shuffled NO INHERIT outbox_events;
INSERT INTO below VALUES ('after', -3);
COMMIT;
SELECT * FROM wire.events();

-- A trigger may make the child in the middle of the statement that fills it.
CREATE FUNCTION route() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('CREATE TABLE IF NOT EXISTS chunk_%s () INHERITS (outbox_events)', NEW.n / 10);
    EXECUTE format('INSERT INTO chunk_%s SELECT $1.*', NEW.n / 10) USING NEW;
    RETURN NULL;
END $$;
CREATE TRIGGER route BEFORE INSERT ON outbox_events FOR EACH ROW EXECUTE FUNCTION route();
INSERT INTO outbox_events VALUES (19, 'routed'), (20, wire.noise(20000));
INSERT INTO outbox_events VALUES (21, 'routed'), (30, 'routed');
SELECT * FROM wire.events();

-- The outbox may itself be a child.
INSERT INTO outbox_events VALUES (22, 'sibling');
INSERT INTO other.grandchild VALUES (9, 'member');
SELECT * FROM wire.events('table', 'public.child');

CALL wire.finish();
