"""The client of Google Cloud Storage, made to wait out a passing outage. gcsfs alone gives up within 20 seconds."""

import logging
from typing import Any

import gcsfs
import tenacity

PATIENCE_SECONDS = 300

logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # it logs a traceback for every error that it then raises


def _is_busy(error: BaseException) -> bool:
    return isinstance(error, gcsfs.retry.HttpError) and str(error.code) in ("408", "429", "500", "503", "504")


class PatientFileSystem(gcsfs.GCSFileSystem):
    async def _request(self, *arguments: Any, **keywords: Any) -> Any:
        stop, again = tenacity.stop_after_delay(PATIENCE_SECONDS), tenacity.retry_if_exception(_is_busy)
        return await tenacity.AsyncRetrying(stop=stop, retry=again, reraise=True)(
            super()._request, *arguments, **keywords
        )
