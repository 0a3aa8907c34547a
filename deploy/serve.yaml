# The skinray deployment for a running Ray cluster that has skinray installed on every node:
#
#     serve deploy deploy/serve.yaml
#
# To change the model, edit `model` and deploy again. Old replicas serve until the new ones are ready.
proxy_location: EveryNode

http_options:
  # Any other address needs SKINRAY_TOKEN in the environment of the cluster's nodes, or the proxies refuse to listen.
  host: 127.0.0.1
  port: 8000

controller_options:
  runtime_env:
    env_vars:
      # Installs the token check, the limits on size and load, and the 503 for no replica in Serve's proxy. Serve reads
      # this only when it starts, so run `serve shutdown` first if it is already running without it.
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: skinray.serving.guard.proxy_middleware

applications:
  - name: skinray
    route_prefix: /
    import_path: skinray.serving.deployment:application
    args:
      # s3:// URIs, or absolute paths that every node can access.
      model: s3://my-bucket/skinray/model
      out: s3://my-bucket/skinray/results
      # min_replicas: 2   # default: two, where two fit
      # max_replicas: 8   # default: one per GPU, else one per core
