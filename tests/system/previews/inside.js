// The server in the sandbox. It listens on loopback only, as development servers do.
const crypto = require("crypto");
const http = require("http");
const zlib = require("zlib");

// A page with as many links to itself as the path says, and its length.
function links(request, response) {
  response.setHeader("content-type", "text/html");
  response.end(`<a href="http://${request.headers.host}/">`.repeat(request.url.split("/")[2]));
}

// Stores the JSON that is posted, and answers with all of it and a link to itself.
const stored = [];
async function notes(request, response) {
  if (request.method === "POST") stored.push(await require("stream/consumers").json(request));
  response.setHeader("content-type", "application/json");
  response.end(JSON.stringify({ stored, self: `http://${request.headers.host}/notes` }));
}

// A compressed script that names its socket as webpack-dev-server's do, or a damaged one.
function bundle(request, response) {
  const script = `${" ".repeat(1e6)}"?protocol=ws%3A&hostname=0.0.0.0&port=3000&pathname=%2Fws"`;
  response.setHeader("content-type", "text/javascript").setHeader("content-encoding", "gzip");
  response.end(request.url.endsWith("damaged") ? script : zlib.gzipSync(script));
}

const server = http.createServer((request, response) => {
  if (request.url === "/stream") return response.write("first\n");
  if (request.url === "/mirror") return request.pipe(response);
  if (request.url === "/notes") return notes(request, response);
  if (request.url === "/hang-up") return request.socket.destroy();
  if (request.url.startsWith("/links/")) return links(request, response);
  if (request.url.startsWith("/bundle")) return bundle(request, response);
  if (request.url === "/login") {
    const headers = { location: `http://${request.headers.host}/home` };
    return response.writeHead(302, { ...headers, "set-cookie": "id=1; Domain=localhost; Secure" }).end();
  }
  response.end(JSON.stringify({ url: request.url, headers: request.headers }));
});

// Sends the URL that it was asked for, then echoes short messages.
server.on("upgrade", (request, socket) => {
  const key = request.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
  const accept = crypto.createHash("sha1").update(key).digest("base64");
  const send = (data) => socket.write(Buffer.concat([Buffer.from([0x81, data.length]), data]));
  socket.write("HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n");
  socket.write(`Sec-WebSocket-Accept: ${accept}\r\n\r\n`);
  send(Buffer.from(request.headers.host + request.url));
  socket.on("error", () => {});
  socket.on("data", (frame) => {
    if (frame[0] !== 0x81) return socket.end(Buffer.from([0x88, 0]));
    send(frame.subarray(6).map((byte, index) => byte ^ frame[2 + (index % 4)]));
  });
});

server.listen(3000, "127.0.0.1", () => console.log("listening"));
