# An app with a proxy of its own. Needs Kubernetes 1.29, which starts a sidecar before the app and
# stops it after. Apply with policies.yaml; set the images, the upstream and the app's Secret.
#   kubectl exec -it POD -c pgdeadline -- pgdeadline top
# That reaches one pod; fleet.yaml shows how to reach them all.
# Scrape each pod's pg-metrics port, in a job named pgdeadline. /metrics has no login, so keep other
# namespaces from it with a NetworkPolicy.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: shop }
  template:
    metadata:
      labels: { app.kubernetes.io/name: shop }
    spec:
      # Or a Service named pgdeadline would add PGDEADLINE_PORT and more to the proxy's variables.
      enableServiceLinks: false
      # The app's own shutdown (here up to 30 s) and then drain_timeout must both fit.
      terminationGracePeriodSeconds: 45
      containers:
        - name: shop
          image: registry.example.com/shop:1.0.0
          env:
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: { name: shop-database, key: password }
            - name: DATABASE_URL
              value: postgresql://shop@127.0.0.1:6433/shop?sslmode=disable
      initContainers:
        # Only this pod can reach it. If Postgres asks the pod for no password (a trust or cert
        # rule), logins are refused until you add PGDEADLINE_ALLOW_PASSWORDLESS=true.
        - name: pgdeadline
          image: registry.example.com/pgdeadline:0.1.0
          restartPolicy: Always
          env:
            - name: PGDEADLINE_UPSTREAM # No password: each client logs in as itself.
              value: postgresql://postgres:5432
            - name: PGDEADLINE_LISTEN
              value: 127.0.0.1:6433
            - name: PGDEADLINE_METRICS # The kubelet probes the pod's address.
              value: 0.0.0.0:9433
            - name: PGDEADLINE_POLICIES
              value: /etc/pgdeadline/tenants
            - name: PGDEADLINE_DRAIN_TIMEOUT
              value: 5s
          ports:
            - { name: pg-metrics, containerPort: 9433 }
          # No CPU limit: a throttled proxy delays every query, and its timers.
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            limits: { memory: 512Mi }  # holds one worker with the default text_memory
          startupProbe:
            httpGet: { path: /readyz, port: pg-metrics }
            periodSeconds: 1
            failureThreshold: 60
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
