# The shipper's options, for sidecar.yaml and deployment.yaml alike.
# The files come from the Secret outbox-shipper, with the keys dsn, postgres-ca.pem, kafka-password and kafka-ca.pem.
apiVersion: v1
kind: ConfigMap
metadata:
  name: outbox-shipper
data:
  OUTBOX_DSN_FILE: /secrets/dsn
  OUTBOX_BROKERS: kafka-bootstrap.kafka:9093
  OUTBOX_TOPIC: orders.lifecycle.v1
  OUTBOX_LOG_FORMAT: json
  OUTBOX_KAFKA_SECURITY_PROTOCOL: SASL_SSL
  OUTBOX_KAFKA_SSL_CA_LOCATION: /secrets/kafka-ca.pem
  OUTBOX_KAFKA_SASL_MECHANISM: SCRAM-SHA-512
  OUTBOX_KAFKA_SASL_USERNAME: outbox-shipper
  OUTBOX_KAFKA_SASL_PASSWORD_FILE: /secrets/kafka-password
