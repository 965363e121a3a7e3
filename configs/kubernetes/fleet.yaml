# A shared fleet, at pgdeadline:6433. Apply with policies.yaml; set the image and the upstream.
# Postgres sees these pods' addresses, so it must ask them for passwords. Leave allow_passwordless
# off: with a trust or cert rule it would admit everyone who can reach the Service.
# Clients have no TLS here. To give them TLS, mount a certificate and see docs/tls.md.
#
# Scrape each pod's pg-metrics port, in a job named pgdeadline. /metrics has no login, so keep other
# namespaces from it with a NetworkPolicy. A service mesh that connects from loopback opens /status
# to all its callers too.
#
# This reaches one replica:
#   kubectl exec -it POD -c pgdeadline -- pgdeadline top
# To reach them all, uncomment PGDEADLINE_ADMIN_TOKEN and the last Service below, and add
# --metrics pgdeadline-pods:9433 to the command.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pgdeadline
spec:
  replicas: 3
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app.kubernetes.io/name: pgdeadline }
  template:
    metadata:
      labels: { app.kubernetes.io/name: pgdeadline }
    spec:
      # Or the Service below would add PGDEADLINE_PORT and more to the proxy's own variables.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # More than the preStop sleep and drain_timeout together.
      terminationGracePeriodSeconds: 45
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: pgdeadline }
      containers:
        - name: pgdeadline
          image: registry.example.com/pgdeadline:0.1.0
          env:
            - name: PGDEADLINE_UPSTREAM # No password: each client logs in as itself.
              value: postgresql://postgres:5432
            - name: PGDEADLINE_LISTEN
              value: 0.0.0.0:6433
            - name: PGDEADLINE_METRICS # The kubelet probes the pod's address.
              value: 0.0.0.0:9433
            - name: PGDEADLINE_POLICIES
              value: /etc/pgdeadline/tenants
            - name: PGDEADLINE_DRAIN_TIMEOUT
              value: 30s
            # - name: PGDEADLINE_ADMIN_TOKEN
            #   valueFrom:
            #     secretKeyRef: { name: pgdeadline-admin, key: token }
          ports:
            - { name: postgres, containerPort: 6433 }
            - { name: pg-metrics, containerPort: 9433 }
          # No CPU limit: a throttled proxy delays every query, and its timers.
          resources:
            requests: { cpu: "1", memory: 256Mi }
            limits: { memory: 1Gi }  # allow 512Mi for each worker
          lifecycle:
            # The Service stops sending new clients before the proxy starts to refuse them.
            preStop:
              exec: { command: [sleep, "5"] }
          startupProbe:
            httpGet: { path: /readyz, port: pg-metrics }
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /readyz, port: pg-metrics }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: pg-metrics }
            timeoutSeconds: 5
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - name: policies # Not by subPath, which never sees an update.
              mountPath: /etc/pgdeadline/tenants
              readOnly: true
            - name: tmp # For the admin token's file.
              mountPath: /tmp
      volumes:
        - name: policies
          configMap: { name: pgdeadline-policies }
        - name: tmp
          emptyDir: { medium: Memory, sizeLimit: 1Mi }
---
apiVersion: v1
kind: Service
metadata:
  name: pgdeadline
  labels: { app.kubernetes.io/name: pgdeadline }
spec:
  # No session affinity: any replica can pass on any client's cancel.
  # Metrics have no login and differ by replica, so their port is not here.
  selector: { app.kubernetes.io/name: pgdeadline }
  ports:
    - { name: postgres, port: 6433, targetPort: postgres, appProtocol: tcp }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pgdeadline
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: pgdeadline }
# ---
# apiVersion: v1
# kind: Service
# metadata: { name: pgdeadline-pods }
# spec:
#   clusterIP: None # The name then has the address of every pod.
#   publishNotReadyAddresses: true # A draining replica still runs statements.
#   selector: { app.kubernetes.io/name: pgdeadline }
