# The shipper in pods of its own, so that the application can be denied any route to Kafka.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: outbox-shipper
spec:
  # One ships and one waits. A standby is ready, so a rolling update goes on.
  replicas: 2
  selector:
    matchLabels: {app: outbox-shipper}
  template:
    metadata:
      labels: {app: outbox-shipper}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9745"
    spec:
      # A Service named outbox-something would otherwise inject OUTBOX_* variables, which the shipper reads as options.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # A drain takes at most 20 s.
      terminationGracePeriodSeconds: 30
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: outbox-shipper}
      containers:
        - name: outbox-shipper
          image: outbox-shipper:0.1.0
          envFrom:
            - configMapRef: {name: outbox-shipper}
          ports:
            - {name: outbox-metrics, containerPort: 9745}
          livenessProbe:
            httpGet: {path: /livez, port: 9745}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: 9745}
            periodSeconds: 5
          resources:
            # A backlog takes under 128 MB. The rest is for a full --stuck-buffer, and events of many megabytes.
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 320Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: outbox-secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - name: outbox-secrets
          secret: {secretName: outbox-shipper}
---
# The application reaches DNS and PostgreSQL, and nothing else. Add whatever else it calls.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: orders-egress
spec:
  podSelector:
    matchLabels: {app: orders}
  policyTypes: [Egress]
  egress:
    - ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
        - {protocol: TCP, port: 5432}
