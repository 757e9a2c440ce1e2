# The shipper as a native sidecar (Kubernetes 1.29 or later). One replica ships and the others wait.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
spec:
  replicas: 3
  selector:
    matchLabels: {app: orders}
  template:
    metadata:
      labels: {app: orders}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9745"
    spec:
      # A Service named outbox-something would otherwise inject OUTBOX_* variables, which the shipper reads as options.
      enableServiceLinks: false
      # The application's own shutdown, then at most 20 s for the drain.
      terminationGracePeriodSeconds: 60
      initContainers:
        - name: outbox-shipper
          image: outbox-shipper:0.1.0
          restartPolicy: Always
          envFrom:
            - configMapRef: {name: outbox-shipper}
          ports:
            - {name: outbox-metrics, containerPort: 9745}
          # No readiness or startup probe: a sidecar's counts for the whole pod, so a Kafka outage would take the
          # application out of service. /livez depends on neither server.
          livenessProbe:
            httpGet: {path: /livez, port: 9745}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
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
          # Mounted here alone, and with no subPath, which would stop rotated secrets from arriving.
          volumeMounts:
            - {name: outbox-secrets, mountPath: /secrets, readOnly: true}
      containers:
        - name: orders
          image: orders:1.0.0
      volumes:
        - name: outbox-secrets
          secret: {secretName: outbox-shipper}
