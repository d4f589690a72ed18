"""Sends one request as one actor, notes what it did, and undoes it."""

import json
import re
from dataclasses import dataclass
from http.cookies import SimpleCookie

from django.conf import settings
from django.contrib import messages
from django.db import connection, transaction
from django.test import Client
from django.test.client import BOUNDARY, MULTIPART_CONTENT, encode_multipart

from teams.actions.credentials import create_token
from tests.routes.calls import filled

CSRF = "c" * 32
_WRITE = re.compile(r'\s*(?:INSERT INTO|UPDATE|DELETE FROM) (?!"django_session"|"teams_token" SET "last_used_at")')


@dataclass
class Answer:
    status: int
    headers: dict
    text: str
    wrote: bool


class Visitor:
    def __init__(self, membership, values):
        self.values = values
        self.client = Client(enforce_csrf_checks=True, raise_request_exception=False)
        self.session, self.bearer = {}, {}
        if membership:
            self.client.force_login(membership.user, backend="django.contrib.auth.backends.ModelBackend")
            self.session = {settings.SESSION_COOKIE_NAME: self.client.session.session_key}
            self.bearer = {"Authorization": f"Bearer {create_token(membership, 'tests')[1]}"}

    def send(self, call, method=None, csrf=CSRF):
        self.client.cookies = SimpleCookie({settings.CSRF_COOKIE_NAME: CSRF} | ({} if call.is_api else self.session))
        headers = {"X-CSRFToken": csrf} | (self.bearer if call.is_api else {})
        writes = []

        def note(execute, sql, *arguments):
            writes.append(_WRITE.match(sql))
            return execute(sql, *arguments)

        with transaction.atomic(), connection.execute_wrapper(note):
            response = self.client.generic(
                method or call.method, call.url(self.values), *self._body(call), headers=headers
            )
            text = response.getvalue().decode(errors="replace")
            transaction.set_rollback(True)
        return Answer(_status(response), response.headers, text, any(writes))

    def _body(self, call):
        body = filled(call.body, self.values)
        if body is None or isinstance(body, bytes):
            return body or b"", "application/octet-stream"
        if call.is_api:
            return json.dumps(body), "application/json"
        return encode_multipart(BOUNDARY, body), MULTIPART_CONTENT


def _status(response):
    """Pages say no by redirects too: to the sign-in form, or onwards with an error message."""
    if response.status_code != 302 or response.wsgi_request.path == "/sign-out/":
        return response.status_code
    if response.url.startswith("/sign-in/"):
        return 401
    return 400 if any(each.level == messages.ERROR for each in messages.get_messages(response.wsgi_request)) else 302
