"""A scripted OpenAI-compatible server on loopback, for the faults that a real one will not show on request."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-0123456789abcdef"
USAGE = {"prompt_tokens": 10, "completion_tokens": 5}


def completion(text, usage=USAGE, finish_reason="stop", **message):
    choice = {"index": 0, "message": {"role": "assistant", "content": text, **message}, "finish_reason": finish_reason}
    return 200, {"object": "chat.completion", "model": "served", "choices": [choice], "usage": usage}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
        answer = self.server.script.pop(0) if self.server.script else self.server.answer(body)
        if answer is None:
            return
        self.send_response(answer[0])
        for name, value in {"Content-Type": "application/json", "Retry-After": "0", "Location": "/moved"}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(answer[1]).encode())

    def log_message(self, *args):
        pass


class ChatServer(ThreadingHTTPServer):
    """Gives the answers in `script`, and then those of `answer`. Each is a status and a body, or None to hang up."""

    request_queue_size = 64

    def __init__(self, answer=lambda body: completion("7")):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.requests, self.script, self.answer = [], [], answer

    def endpoint(self, name="api", **fields):
        """The body that adds it. A token costs a thousandth of a dollar, or two in a reply."""
        place = {"name": name, "url": f"http://{self.host}/v1", "model": f"{name}-model", "secret": KEY}
        return place | {"input_price": "1000", "output_price": "2000"} | fields

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


def judging(meets):
    """A server's `answer`, as a judge. `meets` takes a criterion's number and the last reply, and says if it is met."""

    def answer(body):
        reply = json.loads(body["messages"][-1]["content"])["conversation"][-1]["content"]
        keys = body["response_format"]["json_schema"]["schema"]["required"]
        opinions = {
            key: {"reason": f"I read <b>{len(reply)}</b>.", "met": meets(n, reply)} for n, key in enumerate(keys, 1)
        }
        return completion(json.dumps(opinions))

    return answer
