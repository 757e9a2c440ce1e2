"""Tests of outbox_decoder by itself, with no shipper and no Kafka."""
