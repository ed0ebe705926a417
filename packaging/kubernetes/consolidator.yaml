apiVersion: v1
kind: Namespace
metadata:
  name: consolidator
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: consolidator, namespace: consolidator}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: consolidator}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: consolidator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: consolidator}
subjects:
  - {kind: ServiceAccount, name: consolidator, namespace: consolidator}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: consolidator, namespace: consolidator}
data:
  consolidator.toml: |
    version = 1
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: consolidator, namespace: consolidator}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: consolidator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: consolidator}
    spec:
      serviceAccountName: consolidator
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      # Pods are measured through /proc.
      hostPID: true
      # Only a privileged container gets the node's cgroup namespace. There is no CPU limit, since
      # the daemon would take that for the size of the machine.
      containers:
        - name: daemon
          image: consolidator:0.1.0
          args: [daemon, --config, /etc/consolidator/consolidator.toml]
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          resources:
            requests: {cpu: 20m, memory: 64Mi}
          volumeMounts:
            - {name: runtime, mountPath: /run/consolidator}
            - {name: sys, mountPath: /sys}
            - {name: config, mountPath: /etc/consolidator, readOnly: true}
        # A container is killed whole, guardian and all. So this one resumes the pods if that one dies.
        - name: agent
          image: consolidator:0.1.0
          args: [kubernetes, --node, $(NODE)]
          env:
            - name: NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
          volumeMounts:
            - {name: runtime, mountPath: /run/consolidator}
            - {name: sys, mountPath: /sys}
            # The directory, because the kubelet replaces its state file. Without propagation we
            # would keep other pods' volumes mounted after they have gone.
            - {name: kubelet, mountPath: /var/lib/kubelet, readOnly: true, mountPropagation: HostToContainer}
      volumes:
        # The undo log must outlive the pod.
        - name: runtime
          hostPath: {path: /run/consolidator, type: DirectoryOrCreate}
        - name: sys
          hostPath: {path: /sys, type: Directory}
        - name: kubelet
          hostPath: {path: /var/lib/kubelet, type: Directory}
        - name: config
          configMap: {name: consolidator}
