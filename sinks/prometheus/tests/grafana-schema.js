// Checks the dashboards named on the command line against the types that Grafana publishes.
const assert = require("assert");
const fs = require("fs");
const path = require("path");
const Ajv = require("ajv");
const { createGenerator } = require("ts-json-schema-generator");

const types = path.join(process.env.NODE_PATH, "@grafana/schema/dist/types/raw/dashboard/x/types.gen.d.ts");
const schema = createGenerator({ path: types, skipTypeCheck: true }).createSchema("Dashboard");
const ajv = new Ajv({ strict: false });
const fits = ajv.compile(schema);

for (const file of process.argv.slice(2)) {
  const dashboard = JSON.parse(fs.readFileSync(file, "utf8"));
  assert(fits(dashboard), `${file}: ${ajv.errorsText(fits.errors)}`);
  dashboard.panels[0].gridPos.w = "wide";
  assert(!fits(dashboard), "the schema takes a broken dashboard too");
}
