from .job import score_archive as score_archive
from .pushgateway import push_failure as push_failure
from .pushgateway import push_summary as push_summary
