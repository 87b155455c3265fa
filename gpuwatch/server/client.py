"""Reads an analyzer's API. It uses the standard library, which loads in a tenth of aiohttp's time."""

import json
import os
from http import HTTPStatus
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

from gpuwatch.model.errors import UserError


def fetch_findings(url: str) -> dict[str, Any]:
    if "@" in url:
        raise UserError("--url takes no password; set GPUWATCH_TOKEN to the analyzer's token")
    base = url.rstrip("/") if "://" in url else f"http://{url.rstrip('/')}"
    try:
        request = Request(f"{base}/api/v1/findings")
        if token := os.environ.get("GPUWATCH_TOKEN", "").strip():
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        with build_opener(ProxyHandler({})).open(request, timeout=10) as response:
            answer = json.load(response)
    except HTTPError as error:
        if error.code == HTTPStatus.UNAUTHORIZED:
            raise UserError(f"{base} needs its token; set GPUWATCH_TOKEN to the analyzer's") from None
        raise UserError(f"{base} answered HTTP {error.code}; is it a gpuwatch analyzer?") from None
    except OSError as error:
        reason = error.reason if isinstance(error, URLError) else error
        raise UserError(
            f"no analyzer answers at {base} ({reason}); start one with `gpuwatch run` or `gpuwatch demo`, "
            "or give its --url"
        ) from None
    except (ValueError, HTTPException):
        answer = None
    if not isinstance(answer, dict) or "gpus_reporting" not in answer:
        raise UserError(f"{base} is not the address of a gpuwatch analyzer")
    return answer
