"""`python appworld_data.py ROOT`, in AppWorld's Python: writes a few errands in its format, with its own classes."""

import json
import os
import sys
from pathlib import Path

SETS = {"train": 6, "dev": 1, "test_normal": 3, "test_challenge": 1}
PERSON = {"first_name": "Test", "last_name": "User", "email": "test.user@example.com", "phone_number": "5550100000"}
BIRTHDAY, PASSWORD = "1990-01-01", "open-sesame"
TESTS = {"the answer is the code": "no_op_fail", "the note is pinned": "no_op_fail", "no note is added": "no_op_pass"}
EVALUATION = """
def evaluate(test, public_data, private_data, main_user, models, ground_truth_answer):
    with test("the answer is the code"):
        test.answer(json.loads(models.end.supervisor.Task.all()[0].answer), ground_truth_answer)
    with test("the note is pinned"):
        test.case(bool(models.end.simple_note.Note.find_one(title=public_data.title).pinned), "==", True)
    with test("no note is added"):
        test.case(len(models.end.simple_note.Note.all()), "==", 1)
"""
SOLUTION = """
def solution(apis, requester):
    email = apis.supervisor.show_profile()["email"]
    [account] = apis.supervisor.show_account_passwords()
    token = apis.simple_note.login(username=email, password=account["password"])["access_token"]
    [found] = apis.simple_note.search_notes(access_token=token)
    note = apis.simple_note.show_note(note_id=found["note_id"], access_token=token)
    apis.simple_note.update_note(note_id=note["note_id"], pinned=True, access_token=token)
    apis.supervisor.complete_task(answer=note["content"].split()[-1])
"""


def write_task(data, task, number, solved):
    from appworld.apps import get_all_apps
    from appworld.collections.models import ModelCollection
    from appworld.common.constants import DB_VERSION

    title, code = f"Locker {number}", str(4000 + 37 * number)
    instruction = f"Pin my note {title}, and tell me the code in it."
    models = ModelCollection.load(f":memory:{task}", str(data / "base_dbs"), get_all_apps())
    models.supervisor.Task.create_save(supervisor_id=1, instruction=instruction)
    models.simple_note.Note.create_save(user_id=1, title=title, content=f"The code is {code}", pinned=False)
    folder = data / "tasks" / task
    models.save(str(folder / "dbs"), format="changes")
    models.close()
    specs = {"instruction": instruction, "supervisor": PERSON, "datetime": "2023-05-18T12:00:00"}
    (folder / "specs.json").write_text(json.dumps(specs | {"db_version": DB_VERSION}))
    (truth := folder / "ground_truth").mkdir()
    sizes = dict.fromkeys(("difficulty", "num_apps", "num_apis", "num_solution_code_lines"), 1)
    files = {
        "answer": code,
        "public_data": {"title": title},
        "private_data": {},
        "metadata": sizes | {"mode": "minimal"},
        "test_data": [{"requirement": name, "label": label} for name, label in TESTS.items()],
    }
    for name, content in files.items():
        (truth / f"{name}.json").write_text(json.dumps(content))
    (truth / "evaluation.py").write_text(f"import json\n{EVALUATION}")
    if solved:
        (truth / "compiled_solution.py").write_text(SOLUTION)


def write(data):
    from appworld.apps import get_all_apps
    from appworld.collections.api_docs import ApiDocCollection
    from appworld.collections.models import ModelCollection

    (data / "base_dbs").mkdir(parents=True)
    (data / "datasets").mkdir()
    models = ModelCollection.load(str(data / "base_dbs"), load_apps=get_all_apps(), create_db=True)
    models.admin.MainUser.create_save(**PERSON, birthday=BIRTHDAY)
    models.supervisor.Supervisor.create_save(**PERSON, birthday=BIRTHDAY)
    models.supervisor.AccountPassword.create_save(supervisor_id=1, account_name="simple_note", password=PASSWORD)
    account = {name: PERSON[name] for name in ("first_name", "last_name", "email")}
    models.simple_note.User.create_save(**account, password=PASSWORD, verified=True)
    (data / "api_docs/standard").mkdir(parents=True)
    for app, apis in ApiDocCollection.build(load_apps=tuple(get_all_apps(skip_admin=True))).items():
        docs = {name: doc | {"canary_string": ""} for name, doc in apis.items()}
        (data / f"api_docs/standard/{app}.json").write_text(json.dumps(docs))
    number = 0
    for name, size in SETS.items():
        tasks = [f"{number + place:07x}_1" for place in range(size)]
        (data / "datasets" / f"{name}.txt").write_text("\n".join(tasks))
        for task in tasks:
            write_task(data, task, number := number + 1, solved=name in ("train", "dev"))


if __name__ == "__main__":
    os.environ["APPWORLD_ROOT"] = sys.argv[1]
    write(Path(sys.argv[1], "data"))
