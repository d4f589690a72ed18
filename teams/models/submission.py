from django.db import models


class Submission(models.Model):
    """A form that was sent, and its answer, so that sending it again does nothing twice."""

    digest = models.CharField(max_length=64, primary_key=True)
    # Where the answer led, or the address of the page that it was. Null until there is an answer.
    location = models.TextField(null=True)
    # It may show a new token, so it is encrypted with a key that only the form's sender can supply.
    page = models.BinaryField(null=True)
    created_at = models.DateTimeField(auto_now_add=True, db_index=True)
