# A traced job of two pods with eight GPUs each. Set the image and the Collector's address, then:
#   kubectl create secret generic collector-token --from-file=token=$HOME/.otel-train-token
#   kubectl apply -f examples/cluster/kubernetes.yaml
# See docs/cluster.md.

# Gives the pods their names in DNS, for torchrun.
apiVersion: v1
kind: Service
metadata:
  name: gpt
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: gpt
---
apiVersion: batch/v1
kind: Job
metadata:
  name: gpt
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6
  template:
    spec:
      subdomain: gpt
      restartPolicy: Never
      containers:
        - name: train
          image: your-training-image:1.0
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=gpu
            - --rdzv-backend=c10d
            - --rdzv-id=gpt
            - --rdzv-endpoint=gpt-0.gpt:29400
            - -m
            - otel_train
            - run
            - train.py
          env:
            - name: OTEL_TRAIN_RUN_NAME
              value: gpt
            # The Job's uid: pods that replace failed or evicted ones continue the same run.
            - name: OTEL_TRAIN_RUN_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: OTEL_TRAIN_DIR
              value: /journals
            - name: OTEL_TRAIN_ENDPOINT
              value: http://monitor:4318
            - name: COLLECTOR_TOKEN
              valueFrom:
                secretKeyRef:
                  name: collector-token
                  key: token
            - name: OTEL_EXPORTER_OTLP_HEADERS
              value: Authorization=Bearer%20$(COLLECTOR_TOKEN)
            # A pod's host name says nothing about which machine is slow.
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: OTEL_RESOURCE_ATTRIBUTES
              value: host.name=$(NODE_NAME)
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - name: journals
              mountPath: /journals
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        # This dies with the pod; `otel-train report` then reads the Collector's files. With a
        # ReadWriteMany claim here instead, spans that were not delivered survive too.
        - name: journals
          emptyDir: {}
        - name: shared-memory
          emptyDir:
            medium: Memory
