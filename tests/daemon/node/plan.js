// Gets a plan with a client built from proto/ alone: AIRTAKT_TOKEN=... node plan.js HOST:PORT SITE
// Run `npm install` in this directory first.
const path = require("node:path");
const { promisify } = require("node:util");
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const [address, site] = process.argv.slice(2);
const files = ["inventory", "telemetry", "controller"].map((name) => `airtakt/v1/${name}.proto`);
const includeDirs = [path.join(__dirname, "../../../proto")];
const api = grpc.loadPackageDefinition(loader.loadSync(files, { includeDirs, enums: String })).airtakt.v1;

async function call(service, method, request) {
  const client = new api[service](address, grpc.credentials.createInsecure(), { "grpc.enable_http_proxy": 0 });
  const metadata = new grpc.Metadata();
  metadata.set("authorization", `Bearer ${process.env.AIRTAKT_TOKEN}`);
  try {
    return await promisify(client[method]).call(client, { site, ...request }, metadata);
  } finally {
    client.close();
  }
}

async function main() {
  const names = ["far", "near", "nearest"];
  await call("InventoryService", "UpdateInventory", { put: names.map((name) => ({ name, role: "ROLE_LEARNER" })) });
  const radio = { device: [0, 1, 2], direction: [0, 0, 0], endS: [1, 1, 1], intervalS: [1, 1, 1], sinrDb: [-4, 15, 22] };
  await call("TelemetryService", "ReportTelemetry", { batch: { source: "node", completeUntilS: 1, names, radio } });
  const { plan } = await call("ControllerService", "PlanRound", { run: "node", round: 0, minUpdates: 2 });
  console.log(JSON.stringify(plan));
}

main();
