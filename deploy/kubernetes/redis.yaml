# The Redis in which the head of raycluster.yaml keeps its state. See docs/cluster-files.md.
# That state includes Baton's keys. Redis needs a secret named baton-redis, and does not start without a password.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: baton-redis
spec:
  serviceName: baton-redis
  replicas: 1
  selector:
    matchLabels: {app: baton-redis}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}  # the volume holds the keys too
  template:
    metadata:
      labels: {app: baton-redis}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999}
      containers:
        - name: redis
          image: redis:7.4
          workingDir: /data
          # Each write reaches the disk before Redis answers, since Baton acts on what it has saved.
          command:
            - sh
            - -c
            - |
              : "${REDIS_PASSWORD:?must not be empty}"
              exec redis-server - <<END
              requirepass "$REDIS_PASSWORD"
              appendonly yes
              appendfsync always
              END
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: baton-redis, key: password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: baton-redis
spec:
  selector: {app: baton-redis}
  ports:
    - {name: redis, port: 6379}
---
# Only Ray's head may connect, and the job with which KubeRay clears Redis when the cluster is deleted.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-redis
spec:
  podSelector:
    matchLabels: {app: baton-redis}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: baton}
            matchExpressions:
              - {key: ray.io/node-type, operator: In, values: [head, redis-cleanup]}
      ports:
        - {port: 6379}
