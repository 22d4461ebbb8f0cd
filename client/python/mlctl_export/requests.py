"""Carries out one ExportRequest in this process."""

from __future__ import annotations

import contextlib
import os
import traceback
from typing import Any

from mlctl_export.errors import ExportError, first_line, location, user_frames, user_traceback
from mlctl_export.pack import pack
from mlctl_export.trace import trace


def handle(request: dict[str, Any]) -> str:
    """Writes the request's output and returns an empty string, or leaves no file and returns the reason."""
    output = os.path.abspath(request["output"])
    seed = int(request.get("seed", 0))
    try:
        if "pack" in request:
            pack(request["pack"], seed, output)
        else:
            trace(request["trace"], seed, output)
    except (Exception, SystemExit) as error:
        with contextlib.suppress(OSError):
            os.unlink(output)
        return _explain(error)
    return ""


def _explain(error: BaseException) -> str:
    if isinstance(error, ExportError):
        return str(error)
    if user_frames(error):
        return user_traceback(error)
    if isinstance(error, (OSError, MemoryError)):
        return f"the export failed: {first_line(error)}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"the exporter failed unexpectedly, which is a bug in mlctl: {type(error).__name__} at "
        f"{location(frame.filename, frame.lineno)}: {first_line(error)}"
    )
