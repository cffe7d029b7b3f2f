"""uvicorn's fast HTTP protocol, with limits on a request's URL and headers. By itself it takes any amount of them."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from loopserve.server.responses import ApiError, encode
from loopserve.server.settings import MAX_HEADER_BYTES, MAX_URL_BYTES

_LONG_URL = ApiError(414, f"the URL is longer than the limit of {MAX_URL_BYTES} bytes")
_LARGE_HEADERS = ApiError(431, f"the headers are larger than the limit of {MAX_HEADER_BYTES} bytes")


class LimitedProtocol(HttpToolsProtocol):
    """An exception in one of the parser's callbacks makes uvicorn call `send_400_response`, and hang up."""

    _pending = 0
    """The bytes that have arrived since the end of the headers, or since the latest part of a body."""
    _refusal: ApiError | None = None

    def data_received(self, data: bytes | memoryview) -> None:
        self._pending += len(data)
        super().data_received(data)
        if self._pending > MAX_URL_BYTES + 2 * MAX_HEADER_BYTES and not self.transport.is_closing():
            self._refuse(_LARGE_HEADERS)  # the parser keeps a header until its end, which may never come

    def on_url(self, url: bytes) -> None:
        super().on_url(url)
        if len(self.url) > MAX_URL_BYTES:
            self._stop_parsing(_LONG_URL)

    def on_headers_complete(self) -> None:
        pending, self._pending = self._pending, 0
        if (
            pending > MAX_HEADER_BYTES
            and sum(len(name) + len(value) for name, value in self.headers) > MAX_HEADER_BYTES
        ):
            self._stop_parsing(_LARGE_HEADERS)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._pending = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        self._refuse(self._refusal or ApiError(400, "the request is not valid HTTP"))

    def _stop_parsing(self, refusal: ApiError) -> None:
        self._refusal = refusal
        raise ValueError(refusal)

    def _refuse(self, refusal: ApiError) -> None:
        body = encode(refusal.body())
        head = b"HTTP/1.1 %d \r\ncontent-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
        self.transport.write(head % (refusal.status, len(body)) + body)
        self.transport.close()
