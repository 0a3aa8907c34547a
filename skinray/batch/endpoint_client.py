"""Scoring an archive's files through a running deployment, which stores their rows."""

import json
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple, Self
from urllib.parse import urlencode, urlsplit

import urllib3

from skinray.batch.fetch import BatchOutput, FetchedFile, SkippedFile, classify_decode_error, fetch_file
from skinray.batch.file_scorer import ScoringJobConfig
from skinray.batch.listing import deserialize_files
from skinray.errors import InputError, SkinrayError
from skinray.images import DecoderPool, ImageError, MissingDecoderError, has_image_suffix
from skinray.results import FailureKind, FetchFailure, ImageSource, Result, ResultsWriter, read_results_id, to_table
from skinray.serving import (
    DECODER_FAILURE_HEADER,
    MODEL_PATH,
    ROWS_ADDED_HEADER,
    SCORE_PATH,
    TOKEN_VARIABLE,
    read_token,
)
from skinray.storage import FileInfo

_MAX_CONCURRENT_REQUESTS = 32
_MAX_PENDING_CHUNKS = 2


class _RetryPolicy(urllib3.Retry):
    """Returns a decoder's failure instead of retrying it: it concerns one file, and the replica has already retried."""

    def increment(self, *arguments: Any, **options: Any) -> Self:
        response = options.get("response")
        if response is not None and DECODER_FAILURE_HEADER in response.headers:
            raise urllib3.exceptions.MaxRetryError(options["_pool"], None)  # with raise_on_status off, this returns it
        return super().increment(*arguments, **options)


# A repeated request adds no second row, so every failure may be retried. The delays add up to about two minutes.
_RETRY_POLICY = _RetryPolicy(
    total=30,
    connect=6,
    redirect=False,
    allowed_methods=None,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    raise_on_status=False,
    backoff_factor=0.1,
    backoff_max=5,
    respect_retry_after_header=False,
)


class _RemoteResult(NamedTuple):
    """A row that the deployment has stored. `status` is None if it was stored before the request."""

    source: ImageSource
    status: str | None
    diagnosis: str | None


_FileOutcome = _RemoteResult | Result | SkippedFile | FetchFailure


class EndpointClient:
    """A client of the deployment at `url`, which must serve the model of `config` and store rows at `results_uri`."""

    def __init__(self, url: str, config: ScoringJobConfig, results_uri: str) -> None:
        _validate_url(url)
        self._url = url.rstrip("/")
        self._config = config
        token = read_token()
        self._http = urllib3.PoolManager(
            maxsize=_MAX_CONCURRENT_REQUESTS,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=urllib3.Timeout(connect=10, read=300),
        )
        metadata = self._parse_response(self._send_request("GET", MODEL_PATH))
        if metadata["model_id"] != config.model_id:
            raise InputError(f"{url} serves model {metadata['model_id']}, but --model is {config.model_id}")
        if metadata.get("results_id") != read_results_id(results_uri):
            raise InputError(f"{url} stores its rows in {metadata.get('results')}, which --out must name")
        self._device: str | None = metadata.get("device")

    def iter_outputs(self, chunks: list[bytes], writer: ResultsWriter) -> Generator[BatchOutput, None, None]:
        """Yield the output of each of the serialized `chunks`, once `writer` confirms that its rows are stored."""
        pool = ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS)
        pending_chunks: deque[list[Future[_FileOutcome]]] = deque()
        with closing(DecoderPool(1, self._config.image_size)) as decoders:
            try:
                for chunk in chunks:
                    files = deserialize_files([chunk])
                    pending_chunks.append([pool.submit(self._score_file, file, decoders) for file in files])
                    if len(pending_chunks) > _MAX_PENDING_CHUNKS:
                        yield self._collect_output(pending_chunks.popleft(), writer)
                while pending_chunks:
                    yield self._collect_output(pending_chunks.popleft(), writer)
            finally:
                pool.shutdown(cancel_futures=True)

    def _collect_output(self, futures: list[Future[_FileOutcome]], writer: ResultsWriter) -> BatchOutput:
        outcomes = [future.result() for future in futures]
        remote_results = [outcome for outcome in outcomes if isinstance(outcome, _RemoteResult)]
        self._check_rows_are_stored([result.source for result in remote_results], writer)
        output = BatchOutput(
            rows=to_table(outcome for outcome in outcomes if isinstance(outcome, Result)),
            stored_statuses=[result.status for result in remote_results],
            skipped=[outcome for outcome in outcomes if isinstance(outcome, SkippedFile)],
            failures=[outcome for outcome in outcomes if isinstance(outcome, FetchFailure)],
            device=self._device,
        )
        for result in remote_results:
            if result.status:
                output.drift.update_diagnosis(result.status, result.diagnosis)
        return output

    def _check_rows_are_stored(self, sources: list[ImageSource], writer: ResultsWriter) -> None:
        """Raise `InputError` if `writer` has no row for one of `sources`. A copy of RESULTS has the original's id."""
        uris = [source.uri for source in sources]
        versions = [source.version for source in sources]
        if not writer.has_rows(uris, versions).all():
            writer.refresh()
            if not writer.has_rows(uris, versions).all():
                raise InputError(f"the rows that {self._url} stores do not appear in {writer.uri}, given as --out")

    def _score_file(self, file: FileInfo, decoders: DecoderPool) -> _FileOutcome:
        fetched = fetch_file(file, self._config.model_id)
        if not isinstance(fetched, FetchedFile):
            return fetched
        if not has_image_suffix(file.uri):
            # Notes and tables in the archive get no row, and are not uploaded.
            try:
                decoders.decode(fetched.data)
            except MissingDecoderError:
                pass  # it is an image, and the deployment may have its decoder
            except ImageError as error:
                outcome = classify_decode_error(file, fetched.source, self._config.model_id, error)
                if not isinstance(outcome, Result):
                    return outcome
        return self._upload_file(fetched)

    def _upload_file(self, fetched: FetchedFile) -> _RemoteResult | FetchFailure:
        source = fetched.source
        query = urlencode({"uri": source.uri, "version": source.version})
        response = self._send_request("POST", f"{SCORE_PATH}?{query}", fetched.data)
        if DECODER_FAILURE_HEADER in response.headers:
            return FetchFailure(source.uri, response.json()["error"], FailureKind.DECODER_UNAVAILABLE)
        if response.status == 409:
            return FetchFailure(source.uri, "its content changed during the run")
        if ROWS_ADDED_HEADER not in response.headers:
            return FetchFailure(source.uri, f"the endpoint refused it with HTTP status {response.status}")
        row = self._parse_response(response)
        if row["model_id"] != self._config.model_id:
            raise SkinrayError(f"{self._url} changed to model {row['model_id']} during the run")
        is_added = response.headers[ROWS_ADDED_HEADER] != "0"
        return _RemoteResult(source, row["status"] if is_added else None, row["diagnosis"])

    def _send_request(self, method: str, path: str, body: bytes | None = None) -> urllib3.BaseHTTPResponse:
        try:
            response = self._http.request(method, self._url + path, body=body, retries=_RETRY_POLICY, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            raise SkinrayError(f"{self._url} does not respond: {getattr(error, 'reason', error)}") from error
        if response.status in (401, 403):
            raise InputError(f"{self._url} refuses this client: set {TOKEN_VARIABLE} to its token")
        if _RETRY_POLICY.is_retry(method, response.status) and DECODER_FAILURE_HEADER not in response.headers:
            raise SkinrayError(f"{self._url} still responds with HTTP status {response.status} after retries")
        return response

    def _parse_response(self, response: urllib3.BaseHTTPResponse) -> dict[str, Any]:
        try:
            fields = json.loads(response.data)
        except ValueError:
            fields = None
        if not isinstance(fields, dict) or "model_id" not in fields:
            raise InputError(f"{self._url} is not a skinray deployment (HTTP status {response.status})")
        return fields


def _validate_url(url: str) -> None:
    try:
        is_valid = urlsplit(url).scheme in ("http", "https") and bool(urllib3.util.parse_url(url).host)
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(f"--endpoint must be a URL such as http://127.0.0.1:8000, not {url}")
