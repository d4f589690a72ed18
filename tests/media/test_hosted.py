from environments import media
from environments.episodes import Reply, Task
from environments.host.client import HostedEnvironment, solve
from environments.host.process import traits_of
from tests.media.files import image_url, png
from tests.support.adapters import install_adapter

SOURCE = '''
import PIL.Image
from environments import media


class Adapter(Environment):
    """Say how red the screen is."""

    def __init__(self, name, settings, grader):
        self.settings = settings

    def tasks(self, seed):
        for red in (10, 20):
            screen = media.image(PIL.Image.new("RGB", (8, 8), (red, 0, 0)))
            yield Task("How red?", str(red), messages=[{"role": "user", "content": [screen, media.text("How red?")]}])

    def episode(self, task):
        return Look(task, self.settings)

    def solution(self, task):
        return lambda messages: Reply(str(media.open_image(messages[0]["content"][0]).getpixel((0, 0))[0]))


class Look(Episode):
    def __init__(self, task, settings):
        self.task, self.settings = task, settings

    def start(self):
        return self.task.opening

    def step(self, reply):
        if reply.text == self.task.expected:
            return Judgement(Outcome.PASSED, 1.0, reply.text, "Right.")
        return Turn([{"role": "user", "content": [self.settings[reply.text]]}])
'''


def test_pictures_cross_between_a_host_and_its_client(tmp_path, monkeypatch):
    install_adapter(tmp_path, monkeypatch, "screens", SOURCE)
    broken = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
    with HostedEnvironment("screens", "red", {"inline": image_url(png()), "broken": broken}) as hosted:
        tasks = list(hosted.tasks(0))
        assert len({task.id for task in tasks} | {Task("How red?", "").id}) == 3
        assert media.open_image(tasks[1].opening[0]["content"][0]).getpixel((0, 0)) == (20, 0, 0)
        assert [episode.ending.outcome for episode in solve(hosted, tasks)] == ["passed"] * 2
        turn, error = hosted.step(hosted.start(tasks), [Reply("inline"), Reply("broken")])
    assert media.read(turn.messages[0]["content"][0]) == png()
    assert (error.outcome, "is not an image" in error.reason) == ("error", True)


def test_code_that_is_only_checked_is_not_given_the_callers_folder(tmp_path, monkeypatch):
    declaring = """
    @classmethod
    def declare(cls, name, settings):
        media.image(PIL.Image.new("RGB", (8, 8)))
        return super().declare(name, settings)

    def tasks("""
    install_adapter(tmp_path, monkeypatch, "screens", SOURCE.replace("\n    def tasks(", declaring))
    with media.own_folder():
        traits_of("screens", "red", {})
        assert list(media.folder().iterdir()) == []
