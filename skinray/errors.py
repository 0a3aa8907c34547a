"""The errors that the command line reports as one message."""

import traceback


class SkinrayError(Exception):
    """A run could not finish, for a cause that the message names."""

    exit_status = 1


class InputError(SkinrayError):
    """The command, a setting or an input file is invalid, so an unchanged retry cannot succeed."""

    exit_status = 2


class WorkerError(SkinrayError):
    """An unexpected exception in another process. The command line logs `worker_traceback` before the message."""

    worker_traceback = ""


def wrap_worker_error(description: str, error: BaseException) -> SkinrayError:
    """Return a picklable error for the driver to raise in place of a worker's `error`.

    Call it in the worker, or in the driver on the exception that Ray raised. A SkinrayError, also one inside a
    RayTaskError, is returned unchanged. Anything else becomes a WorkerError with the whole traceback, and a one-line
    message that starts with `description`, such as "a scoring worker failed".
    """
    cause = getattr(error, "cause", None)  # set by RayTaskError
    if not isinstance(cause, BaseException):
        cause = error
    if isinstance(cause, SkinrayError):
        return cause
    lines = str(cause).strip().splitlines()
    wrapped = WorkerError(f"{description} with {type(cause).__name__}" + (f": {lines[-1]}" if lines else ""))
    wrapped.worker_traceback = "".join(traceback.format_exception(error)).rstrip()
    wrapped.add_note(wrapped.worker_traceback)  # so that Python prints it for an uncaught error
    return wrapped
