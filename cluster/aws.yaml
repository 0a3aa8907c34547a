# A Ray cluster on AWS with autoscaling GPU workers. From a checkout:
#
#     ray up cluster/aws.yaml          # also copies your Ray token, from RAY_AUTH_TOKEN or ~/.ray/auth_token
#     ray dashboard cluster/aws.yaml   # an SSH tunnel, the only way to the dashboard; `ray job submit` then works
#
# Set `image`, and the instance profiles. S3 is reached through those, so no key is stored here or on a node.
cluster_name: skinray
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: my-images/skinray:0.1.0  # built from deploy/Dockerfile
  container_name: skinray
  run_options: [--ulimit nofile=65536:65536]

head_node_type: head
available_node_types:
  head:
    # The head runs drivers only.
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.xlarge
      IamInstanceProfile: {Name: skinray-head}  # must also be allowed to start workers and pass them their role
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, Encrypted: true}}
  gpu:
    min_workers: 0
    max_workers: 8
    # One L4, with 16 cores to decode for it.
    resources: {CPU: 16, GPU: 1}
    node_config:
      InstanceType: g6.4xlarge
      IamInstanceProfile: {Name: skinray-worker}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, Encrypted: true}}

# The image has everything installed.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port 6379 --autoscaling-config ~/ray_bootstrap_config.yaml --dashboard-host 127.0.0.1 --disable-usage-stats

worker_start_ray_commands:
  - ray stop
  - ray start --address "$RAY_HEAD_IP:6379"
