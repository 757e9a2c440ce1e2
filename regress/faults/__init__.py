"""Runs the shipper under load while a seeded schedule breaks things, then checks what reached Kafka.

FAULT_SEED chooses another schedule. A run that fails leaves its logs in build/faults.
"""
