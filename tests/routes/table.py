"""Who may do what: a row for each method of each route. A method with no row must answer 405.

`get("route")` is open to viewers; `post("route", MEMBER, body)` to members and owners. See `calls.Call` for the rest.
"""

from tests.routes.calls import ANYONE, MEMBER, OUTSIDER, OWNER, RANKS, VIEWER, delete, get, patch, post, put
from tests.routes.world import DRAFT_FILE, PASSWORD, RECIPE_FILE, TASKS_URL, TEXT
from tests.support.runs import COMMAND, QUICKSTART, completion

RUNNING, LOST, EXTERNAL, MANAGED = ({"run_id": name} for name in ("running", "lost", "external", "managed"))
# For a request that names something of the team's, but not by an id in its path.
HIDDEN = {OUTSIDER: 404}
OPERATOR_ONLY = {OUTSIDER: 403}
# Only the operator's team may run a plain process.
LAUNCH = COMMAND | {"runtime": "bubblewrap"}
OWN_RECIPE = {"recipe_id": "own_recipe"}
BUILT = {"id": "built", "model_source": "id", "model__id": "HuggingFaceTB/SmolLM2-135M-Instruct"}
LIMIT = {"spending_limit": "50"}
NEW_PASSWORD = {"new_password": "quartz meadow 42", "repeat_password": "quartz meadow 42"}
ENDPOINT = {"name": "new", "url": "$receiver", "model": "m", "input_price": "1", "output_price": "2"}
NO_MEMBER = dict.fromkeys((*RANKS, OUTSIDER), 401)
ALREADY_IN = {VIEWER: 400, MEMBER: 400, OWNER: 400}

RUN_PAGES = [
    *map(get, ("run-findings", "attempt-group")),
    get("run-task", query={"task_id": TEXT}),
    *map(get, ("home", "runs", "workers", "spending", "run", "attempts", "attempt", "run-metrics", "run-log")),
    *map(get, ("follow-log", "download-log", "run-outputs", "download-output", "run-details", "run-rejections")),
    get("run", at=RUNNING),
    get("run-progress", at=RUNNING, query={"events": "-1", "log": "-1", "parts": "1"}),
    get("run", at=MANAGED),
    get("run-log", query={"q": "u"}),
    *map(get, ("charts", "chart-view")),
    get("charts", query={"run": "$pair", "group": "*", "smooth": "0.5"}, expect=HIDDEN),
    post("save-chart-view", MEMBER, {"name": "new", "query": "smooth=0.5"}),
    post("delete-chart-view", MEMBER),
    get("pick-runs", query={"run": "$pair"}, expect=HIDDEN),
    post("archive-runs", MEMBER, {"run": "$run_id"}, expect=HIDDEN),
    get("edit-run", MEMBER),
    post("edit-run", MEMBER, {"name": "new"}),
    get("raise-limits", MEMBER, at=RUNNING),
    post("raise-limits", MEMBER, LIMIT, at=RUNNING),
    get("resume-run", MEMBER),
    post("resume-run", MEMBER, LIMIT),
    post("store-files", MEMBER, {"path": "model.pt"}),
    post("discard-files", MEMBER),
    post("stop-run", MEMBER, at=RUNNING),
    post("release-run", OWNER, at=LOST),
    get("quotas"),
    get("edit-quota", OWNER, expect=HIDDEN),
    post("edit-quota", OWNER, {"gpus": "8"}, expect=HIDDEN),
    post("drain-worker", OWNER, expect=OPERATOR_ONLY),
]

PLANNING_PAGES = [
    *map(get, ("catalog", "environment", "drafts", "draft", "draft-review", "export-draft", "recipes", "recipe")),
    post("save-environment", VIEWER, {"saved": "true"}),
    post("drafts", VIEWER, {"environment": "$entry_id"}),
    post("import-draft", VIEWER, {"file": "$draft_file"}),
    post("draft", VIEWER, {"name": "new", "mode": "evaluate", "version": 1}),
    post("launch-draft", MEMBER, {"version": 1}),
    post("delete-draft"),
    post("try-it", MEMBER, {"recipe": QUICKSTART}),
    get("play", MEMBER),
    post("play", MEMBER, {"reply": "7"}),
    post("leave-play", MEMBER),
    get("new-run", MEMBER),
    get("new-run", MEMBER, query={"clone": "$run_id"}, expect=HIDDEN),
    get("new-run", MEMBER, query={"draft": "$draft_id"}, expect=HIDDEN),
    post("new-run", MEMBER, {"kind": "external"}),
    post("new-run-preview", MEMBER, {"command": "true"} | LIMIT),
    post("recipe", MEMBER, {"mode": "evaluate"} | LIMIT),
    post("recipe-preview", VIEWER, {"mode": "evaluate"} | LIMIT),
    post("recipe-qualify", MEMBER),
    *(get(route, at=OWN_RECIPE, expect=HIDDEN) for route in ("recipe", "export-recipe")),
    get("new-recipe", MEMBER),
    get("new-recipe", MEMBER, query={"from": "$own_recipe"}, expect=HIDDEN),
    post("new-recipe", MEMBER, BUILT, query={"environment": "reasoning-gym.chain_sum"}),
    post("import-recipe", MEMBER, {"file": "$recipe_file"}),
    post("remove-recipe", MEMBER, at=OWN_RECIPE, expect=HIDDEN),
    *map(get, ("sweeps", "sweep")),
    post("stop-sweep", MEMBER),
]

DELETION = [
    get("uploads"),
    *(call(f"delete-{kind}", MEMBER) for kind in ("run", "task-set", "grader") for call in (get, post)),
    *(call("delete-recipe", MEMBER, at=OWN_RECIPE, expect=HIDDEN) for call in (get, post)),
    *(delete(f"api:{kind}", MEMBER) for kind in ("run", "task-set", "grader-file")),
    *(get(f"api:{kind}-dependents") for kind in ("run", "task-set", "grader")),
    *(call("delete-upload", MEMBER, expect=HIDDEN) for call in (get, post)),
    delete("api:upload", MEMBER, expect=HIDDEN),
    get("api:upload-dependents", expect=HIDDEN),
    get("api:recipe-dependents", at=OWN_RECIPE, expect=HIDDEN),
]

EVIDENCE_PAGES = [
    *map(get, ("comparison", "compare", "bundle", "report", "attempts-csv", "attempts-jsonl")),
    get("comparison", at=MANAGED),
    get("compare", query={"a": "$run_id", "b": "$other"}, expect=HIDDEN),
    post("check-evidence", MEMBER),
    post("share-report", MEMBER),
    post("revoke-report", MEMBER),
    post("reproduce-run", MEMBER, LIMIT | {"key": "once"}, at=MANAGED),
    get("import-bundle", MEMBER),
    post("import-bundle", MEMBER, {"bundle": "$bundle_file"}),
    get("shared-report", ANYONE, at={"key": "share_key"}),
]

TRAINED = {"run_id": "trained"}
RESULTS = [
    *(get(route, at=TRAINED) for route in ("run-model", "download-model", "model-card", "dataset")),
    *(get(route, at=TRAINED) for route in ("api:model", "api:download-model", "api:model-card", "api:dataset")),
    get("run-model"),
    post("merge", MEMBER, LIMIT, at=TRAINED),
    post("api:merge", MEMBER, LIMIT, at=TRAINED),
    get("api:hub-repository", MEMBER, at=TRAINED, query={"repo": "lab/sums"}),
    *(get(route, at=TRAINED) for route in ("run-chat", "api:chat-turns", "api:chat-turn")),
    get("run-chat"),
    get("run-chat", at=TRAINED, query={"conversation": "$conversation"}),
    *(post(route, MEMBER, {"message": "7"}, at=TRAINED) for route in ("run-chat", "api:chat-turns")),
    post("api:chat", MEMBER, LIMIT, at=TRAINED),
    post("end-chat", MEMBER, at=TRAINED),
    get("evaluate", MEMBER),
    get("evaluate", MEMBER, query={"run": "$trained", "path": "adapter"}, expect=HIDDEN),
    post("evaluate", MEMBER, {"candidate": "folder:weights", "environment": "$recipe_id"} | LIMIT),
]

TEAM_PAGES = [
    get("sign-in", ANYONE),
    post("sign-in", ANYONE, {"username": "outsider", "password": PASSWORD}),
    get("sign-in-link", ANYONE, at={"key": "sign_in_key"}),
    post("sign-in-link", ANYONE, at={"key": "sign_in_key"}),
    post("sign-out", ANYONE),
    get("no-team"),
    get("invitation", ANYONE, at={"key": "invitation_key"}),
    post("invitation", ANYONE, {"username": "new"} | NEW_PASSWORD, at={"key": "invitation_key"}, expect=ALREADY_IN),
    *map(get, ("account", "password", "teams", "team", "team-settings", "secrets", "webhooks", "webhook", "audit-log")),
    post("account", VIEWER, {"name": "new"}),
    post("token-revoke"),
    post("password", VIEWER, {"current_password": PASSWORD} | NEW_PASSWORD),
    post("teams", OWNER, {"name": "new"}),
    post("switch-team", VIEWER, {"team": "$team_id"}, expect=HIDDEN),
    post("team", OWNER, {"role": "viewer", "days": 1}),
    post("member-role", OWNER, {"role": "owner"}),
    post("member-remove", OWNER),
    post("invitation-revoke", OWNER),
    post("team-settings", OWNER, {"name": "new"}),
    post("secrets", MEMBER, {"name": "NEW_KEY", "value": "long enough"}),
    post("secret-delete", MEMBER, expect=HIDDEN),
    post("webhooks", OWNER, {"url": "$receiver", "shape": "plain", "topics": "run.ended"}),
    get("endpoints"),
    post("endpoints", MEMBER, ENDPOINT),
    post("endpoint-delete", MEMBER),
    post("webhook-test", OWNER),
    post("webhook-delete", OWNER),
]

RUN_API = [
    *map(get, ("api:findings", "api:attempt-group", "api:reward-parts")),
    get("api:task", query={"task_id": TEXT}),
    get("api:overlay", query={"run": "$pair", "name": "loss"}, expect=HIDDEN),
    *map(get, ("api:chart-views", "api:chart-view")),
    post("api:chart-views", MEMBER, {"name": "new", "query": "smooth=0.5"}),
    delete("api:chart-view", MEMBER),
    *map(get, ("api:runs", "api:run", "api:attempts", "api:attempt", "api:rejections", "api:metrics", "api:points")),
    *map(get, ("api:steps", "api:health", "api:logs", "api:outputs", "api:output")),
    *map(get, ("harnesses", "api:harnesses")),
    *map(get, ("api:spending", "api:charges", "api:workers", "api:attention", "api:uploads")),
    get("api:run", at=RUNNING),
    get("api:run", at=MANAGED),
    get("api:run", at=EXTERNAL),
    get("api:log-search", query={"q": "u"}),
    post("api:runs", MEMBER, LAUNCH),
    post("api:preview", VIEWER, {"recipe": "$recipe_id"} | LIMIT),
    patch("api:run", MEMBER, {"name": "new"}),
    post("api:stop", MEMBER, at=RUNNING),
    post("api:limits", MEMBER, LIMIT, at=RUNNING),
    get("api:unstored"),
    post("api:unstored", MEMBER, {"patterns": ["model.pt"]}),
    delete("api:unstored", MEMBER),
    post("api:release", OWNER, at=LOST),
    post("api:resume", MEMBER, LIMIT),
    post("api:events", MEMBER, [completion("baseline", "new")], at=EXTERNAL),
    post("api:log-text", MEMBER, b"a line\n", at=EXTERNAL),
    post("api:heartbeat", MEMBER, at=EXTERNAL),
    post("api:finish", MEMBER, {"status": "succeeded"}, at=EXTERNAL),
    put("api:output-file", MEMBER, b"weights", {"path": "new.bin"}, EXTERNAL),
    delete("api:output-file", MEMBER, None, {"path": "$path"}, EXTERNAL),
    post("api:uploads", MEMBER, b"rows", {"name": "data.csv"}),
    *map(get, ("api:clusters", "api:quotas")),
    patch("api:quota", OWNER, {"gpus": 8}, expect=HIDDEN),
    patch("api:worker", OWNER, {"draining": True}, expect=OPERATOR_ONLY),
]

PLANNING_API = [
    *map(get, ("api:environments", "api:environment", "api:recipes", "api:recipe")),
    *map(get, ("api:drafts", "api:draft", "api:draft-review", "api:export-draft")),
    put("api:saved-environment"),
    delete("api:saved-environment"),
    post("api:drafts", VIEWER, {"environment": "$entry_id"}),
    post("api:import-draft", VIEWER, DRAFT_FILE),
    patch("api:draft", VIEWER, {"name": "new"}),
    delete("api:draft"),
    post("api:plays", MEMBER, {"recipe": QUICKSTART}),
    get("api:play"),
    delete("api:play", MEMBER),
    post("api:play-moves", MEMBER, {"reply": "7"}),
    post("api:launch-draft", MEMBER, {"version": 1}),
    post("api:qualify", MEMBER),
    *(get(route, at=OWN_RECIPE, expect=HIDDEN) for route in ("api:recipe", "api:recipe-versions", "api:export-recipe")),
    post("api:recipes", MEMBER, RECIPE_FILE),
    delete("api:recipe", MEMBER, at=OWN_RECIPE, expect=HIDDEN),
    *map(get, ("api:sweeps", "api:sweep")),
    post("api:stop-sweep", MEMBER),
]

EVIDENCE_API = [
    *map(get, ("api:comparison", "api:changed-tasks", "api:comparison-context", "api:bundle", "api:report")),
    *map(get, ("api:share", "api:attempts-csv", "api:attempts-jsonl")),
    get("api:comparison", at=RUNNING),
    get("api:validation"),
    get("api:compare", query={"with": "$other"}),
    get("api:agreement", query={"with": "$other"}),
    post("api:check-evidence", MEMBER),
    post("api:share", MEMBER),
    delete("api:share", MEMBER),
    post("api:reproduce", MEMBER, LIMIT, at=MANAGED),
    post("api:imports", MEMBER, "$bundle"),
    get("api:public-key", ANYONE),
]

TEAM_API = [
    *map(get, ("api:account", "api:teams", "api:tokens", "api:team", "api:members", "api:secrets", "api:audit-log")),
    *map(get, ("api:webhooks", "api:webhook", "api:deliveries")),
    post("api:password", VIEWER, {"current_password": PASSWORD, "new_password": "quartz meadow 42"}),
    post("api:teams", OWNER, {"name": "new"}),
    post("api:join", VIEWER, {"url": "$outsiders_invitation"}, expect={OUTSIDER: 409}),
    post("api:tokens", VIEWER, {"name": "new"}),
    delete("api:token"),
    patch("api:team", OWNER, {"monthly_budget": "10"}),
    patch("api:member", OWNER, {"role": "owner"}),
    delete("api:member", OWNER),
    get("api:invitations", OWNER),
    post("api:invitations", OWNER, {"role": "viewer"}),
    delete("api:invitation", OWNER),
    put("api:secret", MEMBER, {"value": "long enough"}, at={"name": "new_name"}),
    delete("api:secret", MEMBER, expect=HIDDEN),
    post("api:webhooks", OWNER, {"url": "$receiver"}),
    delete("api:webhook", OWNER),
    post("api:webhook-test", OWNER),
    *map(get, ("api:endpoints", "api:endpoint")),
    post("api:endpoints", MEMBER, ENDPOINT),
    delete("api:endpoint", MEMBER),
    get("api:schema", ANYONE),
    get("api:docs", ANYONE),
    # It takes a cluster job's token, and no member's.
    post("api:job-reports", ANYONE, at={"job_run_id": "running", "operation": "entry_id"}, expect=NO_MEMBER),
    get("api:no-such-route", ANYONE, expect=dict.fromkeys((*RANKS, OUTSIDER), 404)),
]

HARBOR = [
    *map(get, ("trajectory", "trajectories", "api:trajectory", "api:trajectories")),
    *map(get, ("packages", "package", "download-package", "api:packages", "api:package", "api:download-package")),
    get("api:package-dependents"),
    *(get(name, at={"run_id": "package_install"}) for name in ("package-install", "api:package-install")),
    get("new-package", MEMBER),
    post("new-package", MEMBER, {"requirements": "gem-llm"} | LIMIT),
    post("api:package-installs", MEMBER, {"requirements": ["gem-llm"]} | LIMIT),
    *(call("delete-package", MEMBER) for call in (get, post)),
    delete("api:package", MEMBER),
    get("harbor-check", at={"run_id": "harbor_check"}),
    get("api:harbor-check", at={"run_id": "harbor_check"}),
    get("new-harbor-tasks", MEMBER),
    post("new-harbor-tasks", MEMBER, {"git_url": TASKS_URL, "sandbox": "bubblewrap"} | LIMIT),
    post("api:harbor-tasks", MEMBER, {"source": {"git_url": TASKS_URL}} | LIMIT),
    get("import-harbor-job", MEMBER),
    post("import-harbor-job", MEMBER, {"job": "$harbor_job_file", "phase": "baseline"}),
    post("api:harbor-jobs", MEMBER, "$harbor_job"),
]

EVAL_LOGS = [
    get("import-logs", MEMBER),
    post("import-logs", MEMBER, {"results": "$eval_log_file"}),
    post("api:eval-logs", MEMBER, "$eval_log"),
]

# An upload of another team's is a fault in the body, and a name that no dataset can have never reaches the hub.
NOT_THEIR_UPLOAD = {OUTSIDER: 400}
NO_SUCH_DATASET = dict.fromkeys((MEMBER, OWNER, OUTSIDER), 400)
OWN_TASKS = [
    *map(get, ("task-sets", "task-set", "download-task-set", "grader-files", "download-grader")),
    *map(get, ("media", "api:media")),
    *map(get, ("api:task-sets", "api:task-set", "api:set-tasks", "api:download-task-set")),
    *map(get, ("api:grader-files", "api:grader-file", "api:download-grader")),
    get("new-task-set", MEMBER),
    post("new-task-set", MEMBER, {"files": "$tasks_file"}),
    get("map-tasks", MEMBER, query={"file": "$tasks_upload"}, expect=NOT_THEIR_UPLOAD),
    post("map-tasks", MEMBER, {"name": "new"}, query={"file": "$tasks_upload"}, expect=NOT_THEIR_UPLOAD),
    post("api:preview-tasks", MEMBER, {"files": "$task_files"}, expect=NOT_THEIR_UPLOAD),
    post("api:task-sets", MEMBER, {"files": "$task_files"}, expect=NOT_THEIR_UPLOAD),
    post("fetch-dataset", MEMBER, {"dataset": "not a name"}, expect=NO_SUCH_DATASET),
    post("api:fetch-dataset", MEMBER, {"dataset": "not a name"}, expect=NO_SUCH_DATASET),
    post(
        "new-grader-check",
        MEMBER,
        {"replies": '{"reply": "7", "expected": "7"}', "grader__kind": "last_number"},
        query={"environment": "reasoning-gym.chain_sum"},
    ),
    get("grader-check", MEMBER),
    post("api:grader-checks", MEMBER, {"replies": [{"reply": "7", "expected": "7"}]}),
    get("api:grader-check"),
    post("upload-grader", MEMBER, {"file": "$grader_file"}),
    post("api:grader-files", MEMBER, "$grader_source"),
]

OPERATIONS = [
    get("alive", ANYONE),
    get("ready", ANYONE),
    get("prometheus", ANYONE, expect=dict.fromkeys((*RANKS, OUTSIDER), 404)),
]

CALLS = [
    *OPERATIONS,
    *HARBOR,
    *EVAL_LOGS,
    *OWN_TASKS,
    *DELETION,
    *RUN_PAGES,
    *PLANNING_PAGES,
    *EVIDENCE_PAGES,
    *RESULTS,
    *TEAM_PAGES,
    *RUN_API,
    *PLANNING_API,
    *EVIDENCE_API,
    *TEAM_API,
]
# These give the team's words to whoever brings a key to them, or the bundle that holds them.
BY_KEY = {"invitation", "shared-report", "import-bundle", "api:imports"}
