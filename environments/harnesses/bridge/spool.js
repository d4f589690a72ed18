// As bridge.js, where no socket leads to the policy: node spool.js PORT FOLDER INPUT COMMAND...
// Each request becomes a file in the folder. The worker fetches it, and puts the response beside it.
const { spawn } = require("node:child_process");
const fs = require("node:fs");
const http = require("node:http");
const { buffer } = require("node:stream/consumers");
const { setTimeout: sleep } = require("node:timers/promises");

const [port, folder, input, program, ...words] = process.argv.slice(2);

async function relay(request, response) {
  const id = String(process.hrtime.bigint());
  const body = (await buffer(request)).toString("base64");
  const { method, url: path, headers } = request;
  fs.writeFileSync(`${folder}/${id}`, JSON.stringify({ id, method, path, headers, body }));
  fs.renameSync(`${folder}/${id}`, `${folder}/${id}.request`);
  // Until all of it has arrived, it is not JSON.
  let answer;
  while (!(answer = await fs.promises.readFile(`${folder}/${id}.response`).then(JSON.parse).catch(() => null))) {
    await sleep(20);
  }
  response.writeHead(answer.status, { "content-type": answer.type }).end(answer.body);
}

fs.mkdirSync(folder, { recursive: true });
http.createServer((request, response) => relay(request, response).catch(() => response.destroy()))
  .listen(Number(port), "127.0.0.1", () => {
    const child = spawn(program, words, { stdio: [fs.openSync(input), "inherit", "inherit"] });
    child.on("exit", (code) => process.exit(code ?? 128));
  });
