import json
import traceback
import urllib.request

import boto3
import pytest

from skinray import storage
from skinray.errors import InputError
from tests.support.s3 import find_free_port, run_moto_server

pytestmark = pytest.mark.slow


def read_through_open_file(uri):
    with storage.open_file(uri) as file:
        return file.read()


OPERATIONS = [
    storage.exists,
    storage.read_bytes,
    storage.list_names,
    storage.remove,
    lambda uri: list(storage.walk(uri)),
    lambda uri: storage.write_bytes(uri, b"data"),
    lambda uri: storage.create_file(uri, b"data"),
]


def assert_operations_raise(message, uri, operations=OPERATIONS):
    for operation in operations:
        with pytest.raises(InputError, match=message):
            operation(uri)


def test_s3_reports_a_missing_bucket(s3):
    assert_operations_raise("bucket no-such-bucket does not exist", "s3://no-such-bucket/key")


def test_s3_reports_missing_credentials(s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert_operations_raise("no AWS credentials", f"{s3}/key")


def test_s3_reports_invalid_credentials_and_denied_access(monkeypatch):
    with run_moto_server(find_free_port()) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        boto3.Session().client("s3").create_bucket(Bucket="private")
        iam = boto3.Session().client("iam")
        iam.create_user(UserName="unauthorized")
        statement = {"Effect": "Allow", "Action": "ec2:*", "Resource": "*"}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        iam.put_user_policy(UserName="unauthorized", PolicyName="other", PolicyDocument=policy)
        key = iam.create_access_key(UserName="unauthorized")["AccessKey"]
        # moto checks credentials from here on.
        request = urllib.request.Request(f"{endpoint}/moto-api/reset-auth", b"0", {"Content-Type": "text/plain"})
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

        assert_operations_raise("rejected the credentials", "s3://private/key")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key["AccessKeyId"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", key["SecretAccessKey"])
        for operation in (storage.read_bytes, lambda uri: storage.write_bytes(uri, b"data")):
            with pytest.raises(storage.AccessDeniedError, match="is denied"):
                operation("s3://private/key")


def test_s3_reports_an_expired_token(s3, s3_proxy):
    s3_proxy.select_fault = lambda request: (400, "ExpiredToken")
    operations = [*OPERATIONS, storage.get_file_info, read_through_open_file]
    assert_operations_raise(r"have expired \(ExpiredToken\)", f"{s3}/key", operations)


def test_s3_reports_an_archived_object(s3):
    filesystem, bucket = storage.get_filesystem(s3)
    filesystem.call_s3("put_object", Bucket=bucket, Key="old.jpg", Body=b"data", StorageClass="GLACIER")
    for operation in (storage.read_bytes, read_through_open_file):
        with pytest.raises(storage.ArchivedObjectError, match="Glacier"):
            operation(f"{s3}/old.jpg")


def test_s3_remove_works_on_a_store_that_requires_content_md5(s3, s3_proxy):
    def require_content_md5(request):
        is_batch_delete = request.command == "POST" and "delete" in request.path
        return (400, "MissingContentMD5") if is_batch_delete and "Content-MD5" not in request.headers else None

    s3_proxy.select_fault = require_content_md5
    for name in ("a", "directory/b", "directory/c"):
        storage.write_bytes(f"{s3}/{name}", b"")
    storage.remove(f"{s3}/a")
    storage.remove(f"{s3}/directory")
    assert storage.list_names(s3) == []


@pytest.mark.parametrize("endpoint", ["http://me:hunter2@127.0.0.1:{port}", "me:hunter2@127.0.0.1:{port}"])
def test_s3_errors_mask_the_password_of_the_endpoint(monkeypatch, endpoint):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint.format(port=find_free_port()))
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with pytest.raises((OSError, InputError)) as raised:
        storage.read_bytes("s3://bucket/key")
    assert "s3://bucket/key" in str(raised.value)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
