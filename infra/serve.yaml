# The HTTP endpoint on a Ray cluster whose nodes have unhaze installed: serve deploy infra/serve.yaml
proxy_location: EveryNode

http_options:
  # For 0.0.0.0, start every node with UNHAZE_API_TOKEN set (or UNHAZE_NO_AUTH=1).
  # With neither, callers on other machines get 401.
  host: 127.0.0.1
  port: 8000

# These apply only when Serve first starts on the cluster. To change them, run `serve shutdown` first.
controller_options:
  runtime_env:
    env_vars:
      # The middleware that enforces the token and the limits. Replicas reject requests that bypass it.
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: unhaze.serve.gate.middleware
      UNHAZE_MAX_UPLOAD_MB: "64"
      # As in `unhaze serve`. TUNING in unhaze/serve/server.py gives the reasons.
      RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
      RAY_SERVE_PROXY_USE_GRPC: "1"
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "2000000000"
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "60"
      RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "60"

applications:
  - name: unhaze
    import_path: unhaze.serve.deployment:build
    args: # the options of `unhaze serve`; see docs/serving.md
      models: [ipc, selfpromer] # also directories, URIs and MLflow names, as in "drone=models:/drone@champion"
      depth_model: depth
      device: auto
      max_pixels: 100000000
      max_queued: 32
      min_replicas: 1
      max_replicas: 0 # as many as the cluster holds now
