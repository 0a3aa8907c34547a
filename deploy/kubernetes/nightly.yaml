# Scores an archive every night on the cluster of cluster/kuberay.yaml. Set the image and the three locations.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: skinray-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 21600
  jobTemplate:
    spec:
      # A repeated run scores only what is missing.
      backoffLimit: 2
      activeDeadlineSeconds: 79200
      template:
        metadata:
          labels: {skinray/client: "true"}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          containers:
            - name: submit
              image: my-images/skinray:0.1.0
              command: [ray, job, submit, --address, "http://skinray-head-svc:8265", --]
              args:
                - skinray
                - score
                - s3://my-bucket/images
                - --model=s3://my-bucket/skinray/model
                - --out=s3://my-bucket/skinray/results
              env:
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: skinray-ray, key: auth_token}
              resources:
                requests: {cpu: 100m, memory: 512Mi}
              securityContext: {runAsNonRoot: true, allowPrivilegeEscalation: false}
