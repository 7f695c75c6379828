# Every new pod runs the same line, and resumes from the last checkpoint.
# An agent that SIGTERM stops must exit with a code other than 0, or the Job counts as complete.
apiVersion: batch/v1
kind: Job
metadata:
  name: job1
spec:
  backoffLimit: 20
  podReplacementPolicy: Failed # never two pods at once
  podFailurePolicy:
    rules:
      - action: Ignore # an eviction does not count as a retry
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 90 # --grace, plus time for the final push
      shareProcessNamespace: true # the pod's pause process reaps the agent's orphans
      containers:
        - name: agent
          image: registry.example.com/my-agent:1 # built from Dockerfile
          workingDir: /work
          command:
            - runsync
            - run
            - job1
            - s3://bucket/runs/job1
            - --every=30s
            - --grace=30s
            - --keep-last=20
            - --encrypt
            - --log=/dev/stderr
            - --resume=agent --resume job1
            - --
            - agent
            - --name=job1
          envFrom:
            - secretRef:
                name: runsync # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, RUNSYNC_PASSWORD
          volumeMounts:
            - name: work
              mountPath: /work
      volumes:
        - name: work
          emptyDir: {}
