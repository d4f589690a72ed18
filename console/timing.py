import time
from collections.abc import Callable

from django.http import HttpRequest, HttpResponse

View = Callable[[HttpRequest], HttpResponse]


def server_timing(get_response: View) -> View:
    """Tells a page that polls what its answer cost, so that it can leave the processor to a job on the same host."""

    def timed(request: HttpRequest) -> HttpResponse:
        began = time.thread_time()
        response = get_response(request)
        if request.headers.get("HX-Request") and request.method == "GET" and response.status_code == 200:
            response["Server-Timing"] = f"cpu;dur={1000 * (time.thread_time() - began):.0f}"
        return response

    return timed
