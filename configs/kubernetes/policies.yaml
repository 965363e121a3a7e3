# One key for each tenant file. An edit reaches running proxies without a restart, once the
# kubelet updates the volume, which can take a minute or two. Running pods ignore a bad file, but
# new ones do not start with it, so first run: pgdeadline check --policies FOLDER
apiVersion: v1
kind: ConfigMap
metadata:
  name: pgdeadline-policies
data:
  default.toml: |
    # Nothing is stopped: pgdeadline_would_stop_total counts what would have been.
    mode = "observe"

    [budget]
    default = "30s"
    idle_in_transaction = "5min"
  shop.toml: |
    [match]
    user = "shop"

    [budget]
    default = "2s"
    max = "10s"
    transaction = "15s"
    idle_in_transaction = "5s"
