"""Django's sessions in the database, loaded by plain SQL, since an open page loads its session every second."""

from django.contrib.sessions.backends import db
from django.contrib.sessions.models import Session

from teams.prepared import run_prepared

_DATA = "SELECT session_data FROM django_session WHERE session_key = %s AND expire_date > now()"


# Django signs sessions with the name of this class.
class SessionStore(db.SessionStore):
    def _get_session_from_db(self) -> Session | None:
        for (data,) in run_prepared(_DATA, [self.session_key]):
            return Session(session_data=data)
        # A key that the server did not give out is never taken up.
        self._session_key = None
        return None
