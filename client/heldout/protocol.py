"""The constants of the event protocol that both its ends need."""

PREFIXES = (b"heldout.event ", b"nodus.rl_event ")
MAX_EVENT_BYTES = 1024 * 1024
# Stands in a spool for events that may never have reached it. The console rejects it with this message.
REWRITTEN = b'{"kind": "lost", "message": "$HELDOUT_EVENTS was overwritten, which can lose events. Append to it."}'
# So much of the end of what was read from the events file is kept, to notice that.
REMEMBERED_BYTES = 65_536
