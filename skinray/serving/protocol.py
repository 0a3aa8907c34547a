"""The paths and headers that the API, the middleware and `score --endpoint` share."""

SCORE_PATH = "/v1/score"
INTERVENE_PATH = "/v1/intervene"
MODEL_PATH = "/v1/model"
HEALTH_PATH = "/healthz"
PROXY_HEALTH_PATH = "/-/healthz"  # served by Ray Serve's proxy
DOCS_FILES_PATH = "/docs/files"

# The number of rows that a request added to RESULTS. A repeated request adds none.
ROWS_ADDED_HEADER = "Skinray-Rows-Added"
# Marks a 503 that concerns one image, whose decoder was killed or is not installed. The value is the error's class.
DECODER_FAILURE_HEADER = "Skinray-Decoder-Failure"

RETRY_AFTER_SECONDS = 1
