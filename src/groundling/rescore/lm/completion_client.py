"""An HTTP client for an OpenAI-compatible server, with bounded retries."""

import json
import os
from typing import Any, Self
from urllib.parse import urlsplit

from groundling.errors import InputError

KEY_VARIABLE = "GROUNDLING_LM_KEY"
TIMEOUT_SECONDS = 60.0
CONNECTION_ATTEMPTS = 3
STATUS_ATTEMPTS = 5
BACKOFF_SECONDS = 0.5
MAX_RETRY_AFTER_SECONDS = 300
MAX_RESPONSE_BYTES = 1 << 26  # llama.cpp may list its whole vocabulary
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
# Some servers reject an unsupported option with status 500.
_REJECTION_STATUSES = (400, 404, 405, 422, 500, 501)


def is_server_url(name: str) -> bool:
    return str(name).lower().startswith(("http://", "https://"))


def check_server_url(address: str) -> None:
    if urlsplit(address).username is not None or urlsplit(address).query:
        raise InputError(f"the server's address holds a password or a query; put any key in ${KEY_VARIABLE}")


class UnsupportedError(InputError):
    """The server cannot score answers in the way that was requested. Another way may work."""

    def __init__(self, url: str, cause: str) -> None:
        super().__init__(
            f"{url}: {cause}; check the server and the model, and run the command again to resume"
        )
        self.cause = cause


def _create_session(base_url: str) -> Any:
    import requests
    from urllib3.exceptions import InvalidHeader
    from urllib3.util import Retry

    class BoundedRetry(Retry):
        def parse_retry_after(self, retry_after: str) -> float:
            try:
                seconds = super().parse_retry_after(retry_after)
            except InvalidHeader:
                return 0  # the exponential backoff applies
            if seconds > MAX_RETRY_AFTER_SECONDS:
                raise InputError(
                    f"{base_url}: the server's Retry-After is {seconds:,.0f} s, over the limit of "
                    f"{MAX_RETRY_AFTER_SECONDS} s; run the command again after that time to resume"
                )
            return seconds

    def add_authorization(request: Any) -> Any:
        """As the session's `auth`, this also stops requests from sending credentials from ~/.netrc."""
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(
                    f"${KEY_VARIABLE} must contain only printable ASCII characters; set it again"
                )
            request.headers["Authorization"] = f"Bearer {key}"
        return request

    retry = BoundedRetry(
        total=None,
        connect=CONNECTION_ATTEMPTS - 1,
        read=CONNECTION_ATTEMPTS - 1,
        status=STATUS_ATTEMPTS - 1,
        other=0,
        allowed_methods=None,
        status_forcelist=_TRANSIENT_STATUSES,
        backoff_factor=BACKOFF_SECONDS,
        raise_on_status=False,
    )
    session = requests.Session()
    session.auth = add_authorization
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
    return session


class CompletionClient:
    """A context manager. `address` is as in `http://localhost:8080/v1#MODEL`, where `#MODEL` is optional."""

    def __init__(self, address: str) -> None:
        base_url, _, self.model = address.partition("#")
        self.base_url = base_url.rstrip("/")
        if urlsplit(base_url).path in ("", "/"):
            self.base_url += "/v1"

    def __enter__(self) -> Self:
        self._session = _create_session(self.base_url)
        try:
            self.model = self.model or self._get_only_model()
        except BaseException:
            self._session.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()

    def _get_only_model(self) -> str:
        models = self.request_json(f"{self.base_url}/models").get("data")
        names = (
            [model.get("id") for model in models if isinstance(model, dict)] if type(models) is list else []
        )
        if len(names) != 1:
            raise InputError(
                f"{self.base_url}: the server lists {len(names)} models; "
                f"select one, as in {self.base_url}#NAME"
            )
        return str(names[0])

    def request_json(self, url: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """POST `body` with the model's name, or GET if it is None.

        A redirect is not followed and an error's text is not shown, since either could disclose the key.
        """
        from urllib3.exceptions import HTTPError

        remedy = f"check the server and ${KEY_VARIABLE}, and run the command again to resume"
        try:
            with self._session.request(
                "GET" if body is None else "POST",
                url,
                json=None if body is None else {"model": self.model, **body},
                timeout=TIMEOUT_SECONDS,
                allow_redirects=False,
                stream=True,
            ) as response:
                status = response.status_code
                content = response.raw.read(MAX_RESPONSE_BYTES, decode_content=True)
        except OSError, HTTPError:
            raise InputError(
                f"{url}: no answer within {TIMEOUT_SECONDS:.0f} s, "
                f"in up to {CONNECTION_ATTEMPTS} attempts; {remedy}"
            ) from None
        if status in _REJECTION_STATUSES:
            raise UnsupportedError(url, f"the request failed with status {status}")
        if status != 200:
            raise InputError(f"{url}: the request failed with status {status}; {remedy}")
        try:
            return dict(json.loads(content))
        except TypeError, ValueError, RecursionError:
            raise InputError(f"{url}: the response is not a JSON object; {remedy}") from None

    def request_choices(self, endpoint: str, body: dict[str, Any]) -> Any:
        """Return the unvalidated `choices` of a greedy request to `completions` or `chat/completions`."""
        return self.request_json(f"{self.base_url}/{endpoint}", {"temperature": 0, **body}).get("choices")
