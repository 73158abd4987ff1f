# The HTTP endpoint, on a cluster of its own that grows with the load. Set the image, and create the
# secrets: see docs/deployment.md. Inside Kubernetes it answers at unhaze-api-serve-svc:8000.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: unhaze-api
spec:
  # infra/serve.yaml explains these settings.
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
    controller_options:
      runtime_env:
        env_vars:
          RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: unhaze.serve.gate.middleware
          UNHAZE_MAX_UPLOAD_MB: "64"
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
        args:
          models: [ipc, selfpromer]
          device: cuda
          threads: 7
          min_replicas: 1
          max_replicas: 4
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions:
      mode: token # the operator makes a random one
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0"
        disable-usage-stats: "true"
      template:
        spec:
          securityContext: &unprivileged
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray-head
              image: &image registry.example.com/unhaze:cuda
              env: &token
                - name: UNHAZE_API_TOKEN
                  valueFrom:
                    secretKeyRef: {name: unhaze-api-token, key: token}
              envFrom: &storage
                - secretRef: {name: unhaze-storage, optional: true}
              securityContext: &confined
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *unprivileged
            terminationGracePeriodSeconds: 75
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                env: *token
                envFrom: *storage
                securityContext: *confined
                ports:
                  - {name: serve, containerPort: 8000}
                resources:
                  limits: {cpu: "8", memory: 24Gi, nvidia.com/gpu: "1"}
