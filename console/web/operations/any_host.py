from django.http import HttpRequest, HttpResponse
from django.urls import resolve

from console.operations.traffic import View
from console.web.operations.urls import urlpatterns

_PATHS = {f"/{each.pattern}" for each in urlpatterns}


def answer_at_any_host(get_response: View) -> View:
    """Load balancers and Prometheus ask by an address that no setting can foresee. These answers hold no link."""

    def answer(request: HttpRequest) -> HttpResponse:
        if request.path_info not in _PATHS:
            return get_response(request)
        request.resolver_match = resolve(request.path_info)
        return request.resolver_match.func(request)

    return answer
