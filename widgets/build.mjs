// Bundles the front end into the Python package. The layout worker travels inside it as text,
// so the page never fetches anything.
import { build } from "esbuild";

const common = { bundle: true, minify: true, target: "es2022", legalComments: "inline" };
const worker = await build({
  ...common,
  entryPoints: ["src/layout/worker.ts"],
  format: "iife",
  write: false,
  logOverride: { "empty-import-meta": "silent" },
});
await build({
  ...common,
  entryPoints: { widget: "src/index.tsx" },
  format: "esm",
  outdir: "../gdebug/ui/static",
  define: { LAYOUT_WORKER: JSON.stringify(worker.outputFiles[0].text) },
});
