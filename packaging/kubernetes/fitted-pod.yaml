# A pod whose own image does not have consolidator. It needs no privilege, and no agent on the node.
# Put your image and your command in place of the last container's.
apiVersion: v1
kind: Pod
metadata: {name: fitted}
spec:
  restartPolicy: Never
  volumes:
    - {name: consolidator, emptyDir: {}}
  initContainers:
    - name: copy
      image: consolidator:0.1.0
      command: [cp, /usr/bin/consolidator, /opt/consolidator/]
      volumeMounts:
        - {name: consolidator, mountPath: /opt/consolidator}
  containers:
    - name: job
      image: python:3
      args: [/opt/consolidator/consolidator, fit, --, python, train.py]
      resources:
        limits: {cpu: 2}
      volumeMounts:
        - {name: consolidator, mountPath: /opt/consolidator}
