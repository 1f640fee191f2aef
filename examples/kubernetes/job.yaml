# Trains on two nodes. It needs no privilege, and no volume of the node's: the node's agent finds it.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: train
          # Yours, with PyTorch and the fabtrace wheel.
          image: training
          command: [fabtrace, run, --profiler-only, --, torchrun]
          args: [--nnodes=2, --nproc-per-node=gpu, --node-rank=$(INDEX), --master-addr=train-0.train, train.py]
          env:
            - name: INDEX
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
            - name: FABTRACE_JOB_ID
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - {name: FABTRACE_DIR, value: /tmp/fabtrace}
          resources:
            limits: {nvidia.com/gpu: 8}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # With the default 64 MiB, the agent would see too little to find a slow link.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
