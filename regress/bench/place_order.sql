-- One order, as an application writes it. A pgbench script.
BEGIN;
INSERT INTO orders VALUES (nextval('event_numbers'), 48213, 'placed', 12990) RETURNING id AS number \gset
INSERT INTO outbox_events (event_id, aggregate_type, aggregate_id, event_type, payload, traceparent)
SELECT event_id(:number), 'order' || :number::bigint % topics, :number::bigint % aggregates, 'OrderPlaced', payload,
       '00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01'
FROM event_shape;
COMMIT;
