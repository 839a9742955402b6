# Runs `weft exporter` on every node. docs/reference/monitoring.md says how to make its image.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: weft-exporter
  labels:
    app.kubernetes.io/name: weft-exporter
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: weft-exporter
  template:
    metadata:
      labels:
        app.kubernetes.io/name: weft-exporter
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "19464"
    spec:
      # It finds the jobs of all other pods in /proc.
      hostPID: true
      automountServiceAccountToken: false
      # GPU nodes are usually tainted.
      tolerations:
        - operator: Exists
      containers:
        - name: exporter
          # Any image that has `weft` on its PATH, of the same release as the jobs.
          image: weft-nccl:replace-me
          command: [weft, exporter, --listen=0.0.0.0:19464, --sysfs=/host/sys]
          ports:
            - name: metrics
              containerPort: 19464
          readinessProbe:
            httpGet:
              path: /
              port: metrics
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
            limits:
              memory: 1Gi
          securityContext:
            # Only root is given the capabilities that a container adds.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # It opens a descriptor of each job, whoever runs that.
            capabilities:
              drop: [ALL]
              add: [SYS_PTRACE, DAC_OVERRIDE]
            # The default profile allows that only for processes that have the same profile.
            appArmorProfile:
              type: Unconfined
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - name: sys
              mountPath: /host/sys
              readOnly: true
      volumes:
        - name: sys
          hostPath:
            path: /sys
