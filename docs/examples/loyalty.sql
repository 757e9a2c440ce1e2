-- The loyalty service's database, after sql/inbox.sql.

CREATE TABLE loyalty_points (
    customer_id text   PRIMARY KEY,
    points      bigint NOT NULL
);
