from django.apps import AppConfig


class ConsoleConfig(AppConfig):
    name = "console"

    def ready(self) -> None:
        from axes.signals import user_locked_out

        from console.lockout import record_lock_out

        user_locked_out.connect(record_lock_out)
