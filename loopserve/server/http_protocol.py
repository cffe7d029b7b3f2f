"""uvicorn's fast HTTP protocol, with two gaps closed.

By itself it takes a URL and headers of any size, and it drops the body of a request that offers to upgrade the
connection. Java's HTTP client offers HTTP/2 in every request.
"""

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from loopserve.server.responses import ApiError, encode
from loopserve.server.settings import MAX_HEADER_BYTES, MAX_URL_BYTES

_LARGE_HEADERS = f"the headers are larger than the limit of {MAX_HEADER_BYTES} bytes"


class HttpProtocol(HttpToolsProtocol):
    _pending = 0
    """The bytes that have arrived since the end of the headers, or since the latest part of a body."""

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        self._pending += len(data)
        try:
            self._parse(memoryview(data))
        except (HttpParserError, HttpParserUpgrade) as error:
            refusal = error.__context__  # what one of the parser's callbacks raised
            if not isinstance(refusal, ApiError):
                refusal = ApiError(400, "the request is not valid HTTP, or asks for a tunnel")
            self._refuse(refusal)
        else:
            # The parser keeps a header until its end, which may never come.
            if self._pending > MAX_URL_BYTES + 2 * MAX_HEADER_BYTES:
                self._refuse(ApiError(431, _LARGE_HEADERS))

    def on_url(self, url: bytes) -> None:
        super().on_url(url)
        if len(self.url) > MAX_URL_BYTES:
            raise ApiError(414, f"the URL is longer than the limit of {MAX_URL_BYTES} bytes")

    def on_headers_complete(self) -> None:
        pending, self._pending = self._pending, 0
        if (
            pending > MAX_HEADER_BYTES
            and sum(len(name) + len(value) for name, value in self.headers) > MAX_HEADER_BYTES
        ):
            raise ApiError(431, _LARGE_HEADERS)
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._pending = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _parse(self, data: memoryview) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except HttpParserUpgrade as offer:
                data = data[offer.args[0] :]
                self._decline_upgrade()

    def _decline_upgrade(self) -> None:
        """An offer ends the request before its body, so a new parser reads the same head without the offer.

        `CONNECT` is an upgrade by its method, so it raises again.
        """
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets up its own
        self.parser.feed_data(b"\r\n".join([start, *headers, b"\r\n"]))

    def _refuse(self, refusal: ApiError) -> None:
        self.logger.warning("Refused a request: %s", refusal)
        body = encode(refusal.body())
        head = b"HTTP/1.1 %d \r\ncontent-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
        self.transport.write(head % (refusal.status, len(body)) + body)
        self.transport.close()
