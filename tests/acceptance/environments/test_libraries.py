"""All that the libraries hold. The figures are those of docs/reference/adapters.md."""

from importlib import metadata
from itertools import islice

from environments.adapters.registry import open_environment
from environments.adapters.textarena import GAMES
from environments.episodes import Reply

DRAWS = 10


def test_every_miniwob_page_opens_and_takes_a_click(monkeypatch):
    folder = metadata.distribution("miniwob").locate_file("miniwob/html/miniwob")
    names, varying = sorted(path.stem for path in folder.glob("*.html")), []
    owner = open_environment("miniwob", names[0], {}, None)
    monkeypatch.setattr("environments.adapters.miniwob.adapter.Browser", lambda: owner._browser)
    try:
        for name in names:
            pages = open_environment("miniwob", name, {}, None)
            task = next(pages.tasks(0))
            episode = pages.episode(task)
            varying += [name] * (episode.start() != task.opening)
            assert episode.step(Reply(f"click {episode._page.elements[-1][0]}")), name
            episode.close()
    finally:
        owner.close()
    print(f"\n{len(names)} pages. The same seed gave another page in: {varying}")


def test_every_game_gives_the_same_tasks_twice():
    for name in GAMES:
        one, other = (list(islice(open_environment("textarena", name, {}, None).tasks(0), DRAWS)) for _ in range(2))
        assert one == other, name
        print(f"{name}: {len(set(one))} distinct in {DRAWS} draws")
