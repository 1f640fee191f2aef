# An agent on every node, and one `fabtrace watch`. docs/tasks/kubernetes.md says how to apply it.
apiVersion: v1
kind: Namespace
metadata:
  name: fabtrace
  labels:
    # The agents must see their node's processes.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: fabtrace-agent
  namespace: fabtrace
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: fabtrace-agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fabtrace-agent}
    spec:
      hostPID: true
      automountServiceAccountToken: false
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: fabtrace
          command: [fabtrace, agent, "--listen=0.0.0.0:9470", --token-file=/secret/token, --node=$(NODE_NAME)]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: agent, containerPort: 9470}
          resources:
            requests: {cpu: 20m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              # To look into other pods' processes, to read their records, and to open their
              # libraries with no more than their own users' rights.
              add: [SYS_PTRACE, DAC_READ_SEARCH, SETUID, SETGID]
          volumeMounts:
            - {name: token, mountPath: /secret, readOnly: true}
      volumes:
        - name: token
          secret: {secretName: fabtrace-token}
---
# Its name has the address of every agent.
apiVersion: v1
kind: Service
metadata:
  name: fabtrace-agents
  namespace: fabtrace
spec:
  clusterIP: None
  # The agent of a node that has vanished must stay in the list.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: fabtrace-agent}
  ports:
    - {name: agent, port: 9470}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fabtrace-watch
  namespace: fabtrace
spec:
  replicas: 1
  # Two at once would each run the command for a finding.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: fabtrace-watch}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fabtrace-watch}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        fsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: watch
          image: fabtrace
          command: [fabtrace, watch, --agents=fabtrace-agents.fabtrace.svc, --token-file=/secret/token, "--listen=0.0.0.0:9471", --dir=/evidence]
          ports:
            - {name: metrics, containerPort: 9471}
          readinessProbe:
            httpGet: {path: /metrics, port: metrics}
          resources:
            requests: {cpu: 200m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /secret, readOnly: true}
            - {name: evidence, mountPath: /evidence}
      volumes:
        - name: token
          secret: {secretName: fabtrace-token}
        # Use a persistent volume to keep the evidence when this pod moves.
        - name: evidence
          emptyDir: {}
---
# Prometheus scrapes fabtrace-watch.fabtrace.svc:9471.
apiVersion: v1
kind: Service
metadata:
  name: fabtrace-watch
  namespace: fabtrace
spec:
  selector: {app.kubernetes.io/name: fabtrace-watch}
  ports:
    - {name: metrics, port: 9471}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: fabtrace-agents
  namespace: fabtrace
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: fabtrace-agent}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: fabtrace-watch}
      ports:
        - port: agent
