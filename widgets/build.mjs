// Bundles the front end into the Python package. The layout worker travels inside it, gzipped,
// so the page never fetches anything.
import { gzipSync } from "node:zlib";
import { build } from "esbuild";

const common = { bundle: true, minify: true, target: "es2022", legalComments: "inline" };
const modules = { ...common, format: "esm", outdir: "../gdebug/ui/static" };
const { outputFiles } = await build({
  ...common,
  entryPoints: ["src/layout/worker.ts"],
  format: "iife",
  write: false,
  logOverride: { "empty-import-meta": "silent" },
});
const [worker] = outputFiles;
await build({
  ...modules,
  entryPoints: { widget: "src/index.tsx" },
  define: { PACKED_WORKER: JSON.stringify(gzipSync(worker.contents).toString("base64")) },
  banner: { js: worker.text.match(/\/\*![\s\S]*?\*\//g).join("\n") },
});
await build({ ...modules, entryPoints: { loader: "src/startup/loader.ts" } });
