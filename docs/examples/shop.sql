-- The checkout's database, after `outbox-shipper init`.

CREATE TABLE orders (
    id          uuid    PRIMARY KEY,
    customer_id text    NOT NULL,
    total_cents integer NOT NULL CHECK (total_cents > 0),
    status      text    NOT NULL DEFAULT 'placed' CHECK (status IN ('placed', 'cancelled'))
);

-- Becomes a Kafka header with `outbox-shipper run --header payload_version`.
ALTER TABLE outbox_events ADD COLUMN payload_version smallint NOT NULL DEFAULT 1;

SELECT outbox.require_events('orders', 'order', 'id');
