# An InferenceService's storageUri is a model repository. TLS and tokens are left to KServe's gateway.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: shunter
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8080"
  supportedModelFormats:
    - {name: shunter, version: "1", autoSelect: true}
    - {name: onnx, version: "1"}
    - {name: triton, version: "2"}
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      # Your own copy. With shunter:0.1.0-cuda, add nvidia.com/gpu to the limits.
      image: shunter:0.1.0-cpu
      command: [shunterd]
      args:
        - --model-repository=/mnt/models
        - --model-control-mode=none
        - --listen=0.0.0.0:9000
        - --http=0.0.0.0:8080
        - --state-dir=/var/lib/shunter/state
        - --drain=25
        - --insecure
      readinessProbe:
        httpGet: {path: /readyz, port: 8080}
        periodSeconds: 2
      resources:
        requests: {cpu: 500m, memory: 1Gi}
        limits: {cpu: "2", memory: 4Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: shunter-state, mountPath: /var/lib/shunter}
  volumes:
    - {name: shunter-state, emptyDir: {}}
