# Ray on two pods with eight GPUs each, for deploy/configs/two-nodes.yaml. See docs/cluster-files.md.
# It needs the KubeRay operator and a secret named baton. Change the image.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: baton
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true  # or Baton's autoscaler would wait for pods that never come
  authOptions:
    mode: token
  headGroupSpec:
    rayStartParams:
      disable-usage-stats: "true"
    template:
      spec:
        containers:
          - &container
            name: baton
            image: registry.example.com/baton:0.3.0
            envFrom:
              - secretRef: {name: baton}  # BATON_API_KEY, BATON_ADMIN_KEY and HF_TOKEN
            ports:  # KubeRay puts the head's into the service baton-head-svc
              - {name: gcs-server, containerPort: 6379}
              - {name: http, containerPort: 8000}
              - {name: grpc, containerPort: 8001}
            resources:
              limits: {cpu: "48", memory: 512Gi, nvidia.com/gpu: 8}
            volumeMounts:
              - {name: cache, mountPath: /root/.cache}
              - {name: state, mountPath: /root/.local/state}
        volumes: &volumes
          - name: cache  # with a persistent volume, a new pod would not download the model again
            emptyDir: {}
          - name: state  # updated weights and adapters
            emptyDir: {}
        tolerations: &tolerations
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  workerGroupSpecs:
    - groupName: gpus
      replicas: 1
      minReplicas: 1  # or the idle pod would be removed before `baton up` runs
      maxReplicas: 7
      rayStartParams: {}
      template:
        spec:
          containers: [*container]
          volumes: *volumes
          tolerations: *tolerations
