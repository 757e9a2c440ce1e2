\getenv suite PG_ABS_SRCDIR
\cd :suite
\set home :DBNAME
CREATE DATABASE regress_latin1 TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C';
CREATE DATABASE regress_win1252 TEMPLATE template0 ENCODING 'WIN1252' LOCALE 'C';
CREATE DATABASE regress_euc_jp TEMPLATE template0 ENCODING 'EUC_JP' LOCALE 'C';
CREATE DATABASE regress_sql_ascii TEMPLATE template0 ENCODING 'SQL_ASCII' LOCALE 'C';

-- Values and names are converted to UTF-8, whatever the client's encoding. A bytea is not.
\c regress_latin1
\i sql/include/setup.sql
SET client_encoding = 'UTF8';
CREATE TABLE outbox_events ("clé" text, payload jsonb, raw bytea);
INSERT INTO outbox_events VALUES ('é', '{"ü": "ß"}', '\xe9'), ('plain', '1', '');
SELECT * FROM wire.events('columns', '"clé","payload","raw"');

-- The limit applies to the converted text.
INSERT INTO outbox_events VALUES (repeat('é', 8388609));
SELECT event FROM wire.events();
CALL wire.finish();

-- Not every byte of WIN1252 is a character.
\c regress_win1252
\i sql/include/setup.sql
CREATE TABLE outbox_events (a text, b text);
INSERT INTO outbox_events VALUES (E'\x80', E'\x80\x81');
SELECT * FROM wire.events();
CALL wire.finish();

\c regress_euc_jp
\i sql/include/setup.sql
CREATE TABLE outbox_events (a text, b text);
INSERT INTO outbox_events VALUES (E'\xc6\xfc\xcb\xdc', E'\xfe\xfe');
SELECT * FROM wire.events();
CALL wire.finish();

-- SQL_ASCII passes only if it is UTF-8 already.
\c regress_sql_ascii
\i sql/include/setup.sql
DO $$ BEGIN EXECUTE format('CREATE TABLE outbox_events (%I text, payload jsonb)', E'cl\xe9'); END $$;
INSERT INTO outbox_events VALUES (E'\xc3\xa9', E'"\xc3\xa9"'), (E'\xe9', '1'), (E'\xed\xa0\x80', E'"\xc3"');
SELECT * FROM wire.events();
CALL wire.finish();

\c :home
DROP DATABASE regress_latin1;
DROP DATABASE regress_win1252;
DROP DATABASE regress_euc_jp;
DROP DATABASE regress_sql_ascii;
