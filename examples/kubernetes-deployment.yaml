# An agent that never finishes, replaced in a rolling update. The image is built from Dockerfile.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent1
spec:
  replicas: 1 # a URL holds one run, so each agent needs a Deployment of its own
  minReadySeconds: 10 # a new pod that cannot pull or start does not replace the old one
  strategy:
    # The new pod resumes from the old one's last checkpoint. What the old one does after that is
    # stored aside. To carry on from its very last step instead, use `type: Recreate`.
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app: agent1
  template:
    metadata:
      labels:
        app: agent1
    spec:
      terminationGracePeriodSeconds: 90 # --grace, plus time for the final push
      shareProcessNamespace: true # the pod's pause process reaps the agent's orphans
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
      containers:
        - name: agent
          image: registry.example.com/my-agent:1
          workingDir: /work
          command:
            - runsync
            - run
            - agent1
            - s3://bucket/runs/agent1
            - --every=30s
            - --grace=30s
            - --keep-last=20
            - --or-fresh # /work outlives a container that is killed in the middle of a step
            - --encrypt
            - --log=/dev/stderr
            - --resume=agent --resume agent1
            - --
            - agent
            - --name=agent1
          env:
            - name: RUNSYNC_PASSWORD_FILE
              value: /etc/runsync/password
          envFrom:
            - secretRef:
                name: runsync-aws # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY
          volumeMounts:
            - name: work
              mountPath: /work
            - name: password
              mountPath: /etc/runsync
              readOnly: true
      volumes:
        - name: work
          emptyDir: {}
        - name: password
          secret:
            secretName: runsync-password # with the key `password`
