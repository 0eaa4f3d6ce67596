# A training run on KubeRay 1.5.1 or newer, which `authOptions` needs.
# Push the Dockerfile's image to your registry, and put its name below.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: stampede-runs
spec:
  accessModes: [ReadWriteOnce] # only the driver, on the head, writes a run's folder
  resources:
    requests:
      storage: 50Gi
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: stampede
spec:
  entrypoint: stampede train ppo-mujoco run.dir=/srv/stampede/runs/ppo-mujoco run.resume=true actors.count=7
  backoffLimit: 5 # each retry gets a new cluster, and resumes
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          securityContext: &user
            runAsNonRoot: true
            fsGroup: 1000
          containers:
            - name: head
              image: &image registry.example.com/stampede:0.1
              env:
                - name: WANDB_API_KEY
                  valueFrom:
                    secretKeyRef: {name: wandb, key: api-key, optional: true}
              resources: # the replay buffer lives here too, and Atari's takes 7 GB
                requests: {cpu: 2, memory: 16Gi}
                limits: {cpu: 2, memory: 16Gi}
              volumeMounts:
                - {name: runs, mountPath: /srv/stampede/runs}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: stampede-runs}
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            containers:
              - name: worker
                image: *image
                resources: # for a GPU, add `nvidia.com/gpu: 1` to the limits
                  requests: {cpu: 4, memory: 8Gi}
                  limits: {cpu: 4, memory: 8Gi}
