# Ray on two pods with eight GPUs each, for deploy/configs/two-nodes.yaml. See docs/cluster-files.md.
# It needs the KubeRay operator, redis.yaml, and secrets named baton and baton-redis. Change the image.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: baton
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true  # or Baton's autoscaler would wait for pods that never come
  authOptions:
    mode: token
  gcsFaultToleranceOptions:  # the other pods then wait ten minutes for a new head
    redisAddress: baton-redis:6379
    redisPassword:
      valueFrom:
        secretKeyRef: {name: baton-redis, key: password}
  headGroupSpec:
    rayStartParams:
      disable-usage-stats: "true"
      num-cpus: "0"  # Baton keeps its workers and routers off this pod, so no request is lost with it
    template:
      spec:
        containers:
          - name: ray
            image: &image registry.example.com/baton:0.3.0
            ports:
              - {name: gcs-server, containerPort: 6379}
            resources:
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: front  # `baton up` runs here, and so do the controller and the first router
      replicas: 1
      minReplicas: 1  # or the idle pod would be removed before `baton up` runs
      maxReplicas: 1
      rayStartParams: {}
      template: &pod
        spec:
          containers:
            - name: baton
              image: *image
              envFrom:
                - secretRef: {name: baton}  # BATON_API_KEY, BATON_ADMIN_KEY and HF_TOKEN
              ports:
                - {name: http, containerPort: 8000}
                - {name: grpc, containerPort: 8001}
              resources:
                limits: {cpu: "48", memory: 512Gi, nvidia.com/gpu: 8}
              volumeMounts:
                - {name: cache, mountPath: /root/.cache}
                - {name: state, mountPath: /root/.local/state}
          volumes:
            - name: cache  # with a persistent volume, a new pod would not download the model again
              emptyDir: {}
            - name: state  # updated weights and adapters
              emptyDir: {}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - groupName: gpus
      replicas: 1
      minReplicas: 1
      maxReplicas: 7
      rayStartParams: {}
      template: *pod
---
apiVersion: v1
kind: Service
metadata:
  name: baton
spec:
  selector: {ray.io/cluster: baton, ray.io/group: front}
  publishNotReadyAddresses: true  # a pod's readiness is Ray's, and the router serves without Ray's head
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001}
