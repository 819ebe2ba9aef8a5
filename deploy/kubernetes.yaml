# A job for the Dask operator: a scheduler, workers and the client, with mutual TLS. See docs/clusters.md.
# It needs the secret "daskgraphtex-tls", and the ReadWriteMany claim "daskgraphtex-data" with job.toml on it.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: daskgraphtex
spec:
  job:
    spec:
      restartPolicy: Never
      securityContext: &user
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
      volumes: &volumes
        - name: certificates
          secret:
            secretName: daskgraphtex-tls
            defaultMode: 288 # 0440
        - name: data
          persistentVolumeClaim:
            claimName: daskgraphtex-data
      containers:
        - name: client
          image: &image daskgraphtex:0.3.0 # the image of deploy/Dockerfile, in your registry
          args: [daskgraphtex, run, /data/job.toml, --scheduler, &address "tls://daskgraphtex-scheduler:8786", --wait, "900"]
          env: &environment
            - name: DASK_CONFIG
              value: /certificates/dask.yaml
            - name: DASK_SCHEDULER_ADDRESS
              value: *address
          volumeMounts: &mounts
            - name: certificates
              mountPath: /certificates
              readOnly: true
            - name: data
              mountPath: /data
  cluster:
    spec:
      scheduler:
        spec:
          securityContext: *user
          volumes: *volumes
          containers:
            - name: scheduler
              image: *image
              args: [dask, scheduler, --protocol, tls, --port, "8786", --no-dashboard, --dashboard-address, "127.0.0.1:0"]
              env: *environment
              volumeMounts: *mounts
              ports:
                - name: tcp-comm
                  containerPort: 8786
                  protocol: TCP
              readinessProbe:
                tcpSocket:
                  port: tcp-comm
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: daskgraphtex
            dask.org/component: scheduler
          ports:
            - name: tcp-comm
              port: 8786
              targetPort: tcp-comm
              protocol: TCP
      worker:
        replicas: 8
        spec:
          securityContext: *user
          volumes: *volumes
          containers:
            - name: worker
              image: *image
              args: [dask, worker, *address, --name, $(DASK_WORKER_NAME), --nthreads, "1", --memory-limit, 3GiB, --no-dashboard, --dashboard-address, "127.0.0.1:0"]
              env: *environment
              volumeMounts: *mounts
              resources:
                requests: { cpu: "1", memory: 3Gi }
                limits: { memory: 3Gi }
