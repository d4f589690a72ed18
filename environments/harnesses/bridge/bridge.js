// Runs a command with a loopback port that leads to the policy's socket: node bridge.js PORT SOCKET INPUT COMMAND...
const { spawn } = require("node:child_process");
const fs = require("node:fs");
const net = require("node:net");

const [port, socket, input, program, ...words] = process.argv.slice(2);

function relay(client) {
  const server = net.connect(socket);
  client.on("error", () => server.destroy()).pipe(server);
  server.on("error", () => client.destroy()).pipe(client);
}

net.createServer(relay).listen(Number(port), "127.0.0.1", () => {
  const child = spawn(program, words, { stdio: [fs.openSync(input), "inherit", "inherit"] });
  child.on("exit", (code) => process.exit(code ?? 128));
});
